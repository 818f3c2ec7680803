"""Values under names that say they are secrets, and the code that only mentions such names."""

import json
import random
import string

import pytest
from pydantic import BaseModel

from backstay import LocalBackend, StateBackend
from backstay.core.masking import restore
from backstay.guards import Redact
from backstay.testing import Call
from tests.support.helpers import play, public_data
from tests.support.leaks import PLACEHOLDER

MASKER = Redact(key="k").masker
ALNUM = string.ascii_letters + string.digits

# `@@` marks the value.
FORMS = [
    "DB_PASSWORD=@@",
    "export STRIPE_SECRET_KEY='@@'  # live",
    'declare -x SMTP_PASS="@@"',
    "PGPASSWORD=@@ psql -h db",
    "# OLD_API_KEY=@@",
    "SECRET_KEY_BASE=@@\r\nPORT=80",
    "HOME=/root\0VAULT_TOKEN=@@\0TERM=x",
    '$env:DB_PASSWORD = "@@"',
    "set -gx DB_PASSWORD @@",
    "db:\n  password: @@\n  port: 5432",
    "  clientSecret: '@@' # rotated",
    "  password: >-\n    @@\n  port: 1",
    '{"user": "app", "apiKey": "@@", "n": 1}',
    '{"db":{"password":"@@"}}',
    r'"{\"db_password\": \"@@\"}"',
    r'"A=1\nDB_PASSWORD=@@\nB=2"',
    "{'password': '@@'}",
    '[db]\npassword = "@@"',
    'password = """@@"""',
    "[client]\npassword = @@\nhost = db",
    "spring.datasource.password=@@",
    "<password>@@</password>",
    "<db:Password type='text'><![CDATA[@@]]></db:Password>",
    '<add key="Mail:Password" value="@@" />',
    '<property name="db.password">@@</property>',
    '<user name="app" password="@@"/>',
    '<add value="@@" key="Password"/>',
    "password: &db @@",
    '#define WIFI_PASSWORD "@@"',
    "<key>APIKey</key>\n<string>@@</string>",
    "    environment:\n      - POSTGRES_PASSWORD=@@\n      - TZ=UTC",
    '      - "MYSQL_ROOT_PASSWORD=@@"',
    "      REDIS_PASSWORD: ${REDIS_PASSWORD:-@@}",
    "env:\n  - name: DB_PASSWORD\n    value: @@\n  - name: HOST\n    value: db",
    '[{"name": "DB_PASSWORD", "value": "@@"}]',
    "apiVersion: v1\ndata:\n  dsn: @@\nkind: Secret\nmetadata:\n  name: billing-2024",
    'variable "db_password" {\n  default = "@@"\n}',
    "ENV DB_PASSWORD @@",
    "ARG APP_SECRET=@@ TZ=UTC",
    "//npm.example.org/:_password=@@",
    "machine example.org login app password @@ account a",
    "machine example.org\n  login app\n  password @@",
    "Server=db;User Id=app;Password=@@;Encrypt=true",
    "Password=@@;Server=db",
    "Driver={ODBC};Uid=app;Pwd={@@};",
    "host=db password=@@ sslmode=require",
    "jdbc:postgresql://db/app?user=app&password=@@&ssl=true",
    "app:@@@tcp(db:3306)/app",
    "db:5432:*:app:@@",
    "tool --password @@ --verbose",
    "tool --api-key=@@ run",
    "java -Ddb.password=@@ -jar app.jar",
    "docker run -e 'DB_PASSWORD=@@' image",
    '["tool", "--client-secret", "@@"]',
    "args:\n  - --password\n  - @@",
    "mysql -u root -p@@ shop",
    "docker login -u app -p @@ registry",
    "curl -u app:@@ localhost",
    "CREATE USER app WITH PASSWORD '@@';",
    "CREATE USER app IDENTIFIED BY '@@';",
    "define('DB_PASSWORD', '@@');",
    "'password' => '@@',",
    'connect(host="db", password="@@")',
    'API_KEY: str = "@@"',
    'os.getenv("DB_PASSWORD", "@@")',
    "define( 'DB_PASSWORD',      '@@' );",
    'db_password: str = Field(default="@@")',
    'api_key: str = Field(alias="key", default=SecretStr("@@"))',
    'password = pydantic.SecretStr("@@")',
    'let password = String::from("@@");',
    'config("DB_PASSWORD", cast=str, default="@@")',
    'parser.add_argument("--password", default="@@")',
    'spark.read.option("password", "@@").load()',
    'source.setPassword("@@");',
    'Client.builder().apiKey("@@").build()',
    'db_password <- "@@"',
    'const char password[] = "@@";',
    'var password string = "@@"',
    '    storePassword "@@"',
    "create user app with password '@@';",
    "create user app identified by '@@';",
    "SetEnv DB_PASSWORD @@",
    "fastcgi_param DB_PASSWORD @@;",
    "url=jdbc:oracle:thin:scott/@@@db:1521/app",
    "**Password:** @@",
    "**Password**: @@",
    "User name,Password,Console sign-in URL\r\nada,@@,https://example.org\r\nbob,,none",
    'Access key ID,Secret access key\nsample,"@@"',
]
# These names and places are not enough for a plain word.
FOR_RANDOM_VALUES = [
    "db: {user: app, password: @@, port: 1}",
    "cache:6380,password=@@,ssl=True",
    "MAILGUN_KEY=@@",
    "token: @@",
    "//registry.example.org/:_authToken=@@",
    '{"auths": {"r": {"auth": "@@"}}}',
    "X-Api-Key: @@",
    "Authorization: Token @@",
    "https://example.org/a?access_token=@@&page=2",
    "requirepass @@",
    "aws configure set aws_secret_access_key @@",
    "API_KEY_BACKUP=@@",
    'api_keys = ["none", "@@"]',
    "api_keys:\n  - @@\nport: 1",
    "secrets:\n  client_id: 4f9a1c07be5d48e2a6f3b0c9\n  stripe: @@",
    "password:\n  @@\nport: 1",
    "VAULT_SECRET_ID=@@",
    "**API key:** `@@`",
    "| password | @@ |",
    'headers.add("X-Api-Key", "@@")',
    '{"kty": "EC", "x": "f83OJ3D2xF1Bg8vub9tLe1gHMzV76e8Tus9uPHvRVEU", "d": "@@"}',
    '{\n  "k": "@@",\n  "kty": "oct"\n}',
]
PREFIXES = [
    "",
    "+",
    "-",
    "    12\t",
    "conf/app.env:12:",
    "# ",
    "web-1  | 2030-01-01 10:00:00 INFO ",
]
HARMLESS = """\
password = request.form["password"]
password = os.environ.get("DB_PASSWORD")
DB_PASSWORD = os.environ["DB_PASSWORD"]
    password = hashed
self.password = password
token_verifier = GitHubTokenVerifier(
connect(user=user, password=password, api_key=settings.api_key)
def login(user: str, password: str | None = None, token: Token = None):
def load(path, password=None):
    api_key: SecretStr
    private_key: Ed25519PrivateKey
    password: The password of the account.
const apiKey = args[++i];
  accessToken: string;
  password: form.password,
let secret = await vault.read(name);
if password == "" or token != other:
print("password: " + name + " is wrong")
token = f"{prefix}_{secrets.token_hex(32)}"
TOKEN = r"[A-Za-z0-9_]{36,}"
API_KEY_VARIABLE = "OPENAI_API_KEY"
ACCESS_TOKEN = "access_token"
{"password": "Enter your password", "api_key": "API key"}
DB_PASSWORD=
DB_PASSWORD=changeme
DB_PASSWORD=${DB_PASSWORD}
DB_PASSWORD=$(cat /run/secrets/db)
API_KEY=<your key>
API_KEY=your-api-key-here
password: "{{ vault_password }}"
token: ${{ secrets.GITHUB_TOKEN }}
password: !secret db
DB_PASSWORD_FILE=/run/secrets/db1
PWD=/home/app/project2
PASSWORD_MIN_LENGTH=12
TOKEN_URL=https://example.org/oauth2/token
max_tokens: 4096
secretName: billing-tls-2024
id-token: write
{"nextPageToken": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA", "key": "PROJ-1234"}
cache_key = "d41d8cd98f00b204e9800998ecf8427e"
--- PASS: TestLogin2FA (0.00s)
usage: tool [--password PASSWORD] [--token TOKEN] --password-stdin
The password must have 12 characters.
proxy_pass http://app:8080;
<input type="password" name="password"><label for="password">Password</label>
mkdir -p build2 && mysql -p shop
    certfile=cert_path, keyfile=key_path, password=passphrase_val
connect(\\n    password=hashed\\n)
If you're implementing a client, pass :data:`h11.CLIENT`. If
"Wrong number of segments in token: {0}".format(token)
    "HAS_PSK_TLSv1_3": has_psk_tlsv13,
password: str = Field(description="Used to sign in")
password = getpass("Database: ")
password <- Sys.getenv("PGPASS")
api_key: str = vault.read("billing")
client.get_secret("billing-2024")
set_password("alice", new)
User.objects.values_list("password", "email")
secret "billing-tls" not found
secret_id = "prod/billing/db"
API_KEY = "OPENAI_API_KEY"
DB_PASSWORD=YOUR_DB_PASSWORD
postgres://app:$DB_PASS2@db/app postgres://app:$db_pass@db/app
| password | string | Required |
user, password, host\\nalice, hashed, remote
name,key,tokens_used\\nada,PROJ-1234,12345678
kind: ConfigMap\\ndata:\\n  host: db-1.internal
""".splitlines()


def values(seed):
    chance = random.Random(seed)
    alphabets = [ALNUM, "0123456789abcdef", string.ascii_lowercase + string.digits, ALNUM + "-_"]
    made = [chance.choices(alphabet, k=chance.randint(24, 64)) for alphabet in alphabets]
    return ["a" + "".join(value) for value in made]


def hidden(text):
    masked = MASKER.mask(text)
    assert MASKER.mask(masked) == masked
    assert restore(masked, MASKER.values(text)) == text
    return PLACEHOLDER.sub("@@", masked)


@pytest.mark.parametrize("form", [*FORMS, *FOR_RANDOM_VALUES])
def test_the_value_is_masked_and_nothing_else_whatever_the_prefix(form):
    chosen = ["hunter22", "Summer-2030!", "correct-horse-battery", "swordfish"] * (form in FORMS)
    for prefix in PREFIXES:
        shown = "".join(prefix + line for line in form.splitlines(keepends=True))
        for value in (*values(prefix + form), *chosen):
            assert hidden(shown.replace("@@", value, 1)) == shown, value


@pytest.mark.parametrize(
    "form", ["SECRET_KEY=@@", "SECRET_KEY='@@'", "password: @@", "password = @@"]
)
def test_values_with_symbols_and_passphrases(form):
    chance = random.Random(form)
    noisy = ["".join(chance.choices(ALNUM + "!@#%^&*(-_=+)$/.", k=40)) for _ in range(100)]
    for value in (*noisy, "p@ss(w0rd", "Tr0ub4dor&3", "88261734", "correct horse battery staple"):
        assert hidden(form.replace("@@", value)) == form, value


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("DB_PASSWORD=@@", "ACME_PROD"),
        ('{"password": "@@"}', "ACME_PROD_2024"),
        ("VAULT_SECRET_ID=@@", "1f0c9a2e-55b1-4c7d-9e0a-7b3d2c1e8f44"),
        ("postgres://app:@@@db/app", "$ecureP4ss99"),
    ],
)
def test_values_that_look_like_variables_or_ids(form, value):
    assert hidden(form.replace("@@", value, 1)) == form


def test_salts_of_any_characters():
    chance, form = random.Random(0), "define( 'NONCE_SALT',       '@@' );"
    for _ in range(300):
        salt = "".join(chance.choices(ALNUM + "!@#$%^&*()-_ []{}<>~`+=,.;:/?|", k=64))
        assert hidden(form.replace("@@", salt)) == form


@pytest.mark.parametrize("line", HARMLESS)
def test_code_samples_and_references_are_left_alone(line):
    line = line.replace("\\n", "\n")
    assert MASKER.mask(line) == line


def test_recorded_tool_results_are_left_alone():
    runs = (run for name in ("coding", "repair", "airline") for run in public_data(f"runs-{name}"))
    calls = (call for run in runs for turn in run["turns"] for call in turn.get("calls", ()))
    assert [call for call in calls if MASKER.spans(call["result"] or "")] == []


async def test_a_file_is_changed_around_its_secrets(tmp_path):
    one, two, *_ = values("file")
    text = f'DB_PASSWORD={one}\nPORT=1\nAPP_SECRET="{two}"\nSMTP_PASS=hunter22\n'
    (tmp_path / ".env").write_text(text)
    shown = Redact().mask(text)
    first = PLACEHOLDER.findall(shown)[0]
    answers = await play(
        LocalBackend(tmp_path, commands=True),
        Call("read", file_path=".env"),
        Call("write", file_path=".env", content=shown.replace("PORT=1", "PORT=2")),
        Call("edit", file_path=".env", old_string=f"={first}\n", new_string=f"='{first}'\n"),
        Call("edit", file_path=".env", old_string="PORT=2", new_string="NEW_TOKEN=made-up-7x"),
        Call("edit", file_path=".env", old_string="SMTP_PASS", new_string="SMTP"),
        Call("execute", command=f"echo {first}"),
        capabilities=[Redact()],
    )
    assert not any(value in json.dumps(answers) for value in (one, two, "hunter22"))
    wanted = text.replace("PORT=1", "NEW_TOKEN=made-up-7x").replace(one, f"'{one}'")
    assert (tmp_path / ".env").read_text() == wanted
    assert "--reveal execute" in answers[-1]
    assert "--reveal" in answers[-2]


async def test_a_passage_that_only_looks_like_a_setting_can_be_edited(tmp_path):
    (tmp_path / "a.py").write_text("connect(password=hashed)\n")
    edit = Call("edit", file_path="a.py", old_string="password=hashed", new_string="password=plain")
    await play(LocalBackend(tmp_path), edit, capabilities=[Redact()])
    assert (tmp_path / "a.py").read_text() == "connect(password=plain)\n"


async def test_fields_of_a_result_are_masked_and_can_be_revealed():
    class Login(BaseModel):
        user: str = "app"
        password: str = 'q "b" \\7x'

    def settings():
        return {"db": [Login()], "env": [{"name": "CI_TOKEN", "value": "hunter22"}], "key": "A-1"}

    def connect(password: str):
        return password == Login().password

    def use(sent):
        return Call("connect", password=sent[-1].parts[0].content["db"][0]["password"])

    options = {"tools": [settings, connect], "capabilities": [Redact(reveal=["connect"])]}
    shown, connected = await play(StateBackend(), Call("settings"), use, **options)
    assert json.loads(PLACEHOLDER.sub("#", json.dumps(shown))) == {
        "db": [{"user": "app", "password": "#"}],
        "env": [{"name": "CI_TOKEN", "value": "#"}],
        "key": "A-1",
    }
    assert connected is True


def test_data_whose_shape_says_that_it_is_a_secret_is_masked():
    def data(key, public):
        return [
            {"keys": [{"kty": "EC", "x": public, "d": key}, {"k": key, "kty": "oct"}]},
            {"kind": "Secret", "data": {"tls": key}},
            {"kind": "ConfigMap", "data": {"d": public}},
            f"https://{key}@o1.ingest.sentry.io/42",
        ]

    key, public = "3f9c2a7be41d48c0a65d17e8b90f4c21", "f83OJ3D2xF1Bg8vub9tLe1gHMzV76e8Tus9uPHvRVEU"
    shown = json.dumps(Redact().mask(data(key, public)))
    assert json.loads(PLACEHOLDER.sub("#", shown)) == data("#", public)
