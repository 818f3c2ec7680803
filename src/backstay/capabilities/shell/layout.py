"""What a confined command may read and write, as rules by path. The longest path decides."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path, user_data_path

from backstay.store import sealed, sqlite
from backstay.workspace import config_files

Access = Literal["none", "read", "write"]

CREDENTIALS = """
    ~/.ssh ~/.gnupg ~/.password-store ~/.local/share/keyrings ~/.pki ~/.netrc ~/.git-credentials
    ~/.aws ~/.azure ~/.kube ~/.docker ~/.oci ~/.vault-token ~/.terraform.d/credentials.tfrc.json
    ~/.npmrc ~/.pypirc ~/.cargo/credentials ~/.cargo/credentials.toml ~/.gem/credentials
    ~/.pgpass ~/.pg_service.conf ~/.postgresql ~/.my.cnf ~/.s3cfg ~/.boto ~/.databrickscfg
    ~/.snowflake ~/.dbt ~/.kaggle ~/.huggingface ~/.cache/huggingface/token
    ~/.cache/huggingface/stored_tokens ~/.cache/git ~/.claude ~/.claude.json ~/.codex ~/.gemini
    ~/.bash_history ~/.zsh_history ~/.psql_history ~/.mozilla ~/.Xauthority
    ~/.config/gh ~/.config/glab-cli ~/.config/hub ~/.config/gcloud ~/.config/git/credentials
    ~/.config/op ~/.config/rclone ~/.config/doctl ~/.config/sops ~/.config/github-copilot
    ~/.config/containers/auth.json ~/.config/pypoetry/auth.toml ~/.config/google-chrome
    ~/.config/chromium /etc/shadow /etc/ssl/private
""".split()  # noqa: SIM905
CREDENTIAL_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "GNUPGHOME", "KUBECONFIG"),
    *("NETRC", "PGPASSFILE", "AIRFLOW_CONFIG"),
)
_AIRFLOW_SECRETS = (
    *("airflow.cfg", "airflow.db", "airflow.db-wal", "webserver_config.py"),
    "simple_auth_manager_passwords.json.generated",
)
CACHES = (
    *("~/.npm", "~/.yarn/berry/cache", "~/.local/share/pnpm/store", "~/.bun/install/cache"),
    *("~/.cargo/registry", "~/.cargo/git", "~/go/pkg/mod", "~/.m2/repository", "~/.gradle/caches"),
    *("~/.ccache", "~/.nuget/packages"),
)

# Other programs keep their sockets and scratch files in these, so only what is needed is shown.
_SHARED = ("/tmp", "/run")
_IN_TMP = re.compile(r"""(?<![\w./-])/tmp/(?!backstay-|krb5cc|ssh-)[^/\s'"`:;&|<>()\\]+""")


@dataclass(frozen=True)
class Layout:
    """The rules for one command. All paths are absolute, with links resolved."""

    rules: Mapping[str, Access]
    temp: str
    caches: frozenset[str]
    secrets: frozenset[str]
    """The hidden paths that exist."""
    granted: frozenset[str]
    """What the person has made writable by name, which may be a socket or a device."""
    network: bool

    def access(self, path: str) -> Access:
        while path not in self.rules:
            path = os.path.dirname(path)
        return self.rules[path]

    def around(self, path: str) -> Access:
        """The access that the path would have without a rule of its own."""
        return self.access(os.path.dirname(path))


def build(
    root: str,
    temp: str,
    *,
    writable: Collection[str],
    git_dirs: Collection[str],
    read_only: Collection[str],
    named: Collection[str],
    network: bool,
) -> Layout:
    """The rules for a command in `root`, which can read the `named` paths in shared folders."""
    caches = {path for path in map(_real, (str(user_cache_path()), *CACHES)) if os.path.isdir(path)}
    # A command may have put a link in the place of a path that lies in its folder.
    granted = {path for path in writable if os.path.exists(path) and _real(path) == path}
    own = {root, temp, *git_dirs, *granted}
    hidden = hidden_paths(own)
    shared = [path for path in _SHARED if not is_within(path, own)]
    needed = [*named, *in_tmp([*own, sys.prefix, sys.base_prefix]), _real("/etc/resolv.conf")]
    rules: dict[str, Access] = {"/": "read"}
    rules |= dict.fromkeys(shared, "none")
    rules |= {
        path: "read"
        for path in needed
        if is_within(path, shared) and not is_within(path, own) and _can_show(path, temp)
    }
    rules |= dict.fromkeys(caches | own, "write")
    rules |= {path: "read" for path in read_only if is_within(path, own)}
    rules |= dict.fromkeys(hidden, "none")
    secrets = frozenset(filter(os.path.exists, hidden))
    return Layout(rules, temp, frozenset(caches - own), secrets, frozenset(granted), network)


def hidden_paths(opened: Collection[str]) -> set[str]:
    """Stores, Backstay's keys, and the credentials that are not `opened` by name."""
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    paths = {*CREDENTIALS, *(path.replace("~/.config", config) for path in CREDENTIALS)}
    for name in CREDENTIAL_VARIABLES:
        paths.update(filter(None, os.environ.get(name, "").split(os.pathsep)))
    airflow = os.environ.get("AIRFLOW_HOME") or "~/airflow"
    paths.update(f"{airflow}/{name}" for name in _AIRFLOW_SECRETS)
    found = {path for path in map(_real, paths) if not path.startswith("/dev/")}
    ours = map(_real, map(str, (data_folder(), sealed.key_file())))  # the key may be a link
    return found - {*opened} | {*ours, *sqlite.store_files()}


def own_settings(root: str) -> list[str]:
    """Where Backstay reads what a run is allowed to do."""
    files = [os.path.join(root, config_files.NAME), *map(str, config_files.of_project(root))]
    return [*files, _real(str(config_files.of_user().parent))]


def named_in(command: Iterable[str], env: Mapping[str, str]) -> set[str]:
    """The paths in shared folders that a command or its variables name."""
    searched = (path for path in env.get("PATH", "").split(os.pathsep) if path.startswith("/run/"))
    return {*in_tmp([*command, *env.values()]), *searched}


def in_tmp(texts: Iterable[str]) -> Iterator[str]:
    return (entry for text in texts for entry in _IN_TMP.findall(text))


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(os.path.join(folder, "")) for folder in folders)


def stat_field(path: str, field: str) -> int | None:
    with suppress(OSError):
        return int(getattr(os.stat(path), field))
    return None


def data_folder() -> Path:
    """Where the user's store, keys and trusted settings are."""
    return user_data_path("backstay")


def make_folders(guard_folder: Path | None) -> None:
    """Create the cache folder, which a confined command could not, and that of saved guards."""
    for folder in (user_cache_path(), *([data_folder(), guard_folder] if guard_folder else ())):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def _can_show(path: str, temp: str) -> bool:
    """Whether a path in /tmp can be mounted over the run's own /tmp, without a clash or link."""
    is_folder, own = os.path.isdir(path), temp + path.removeprefix("/tmp")
    clashes = os.path.islink(own) or (os.path.exists(own) and os.path.isdir(own) != is_folder)
    is_link = path.startswith("/tmp/") and os.path.islink(path)
    return (is_folder or os.path.isfile(path)) and not (clashes or is_link)


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
