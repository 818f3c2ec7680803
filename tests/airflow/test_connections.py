"""Connections, through the real clients of each provider, to servers on loopback."""

import json
import os
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from backstay.airflow import MCPHook, ModelHook
from tests.airflow.local import agent_dag
from tests.support.provider import KEY

SONNET = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
REPLIES = {
    "/token": {"access_token": "google-token", "expires_in": 3600},
    "/converse": {
        "output": {"message": {"role": "assistant", "content": [{"text": "Hi."}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 1000, "outputTokens": 10, "totalTokens": 1010},
        "metrics": {"latencyMs": 1},
    },
    ":generateContent": {
        "candidates": [
            {"content": {"role": "model", "parts": [{"text": "Hi."}]}, "finishReason": "STOP"}
        ],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 10},
        "modelVersion": "gemini-3.8-flash",
    },
}


class Cloud(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        self.server.last = SimpleNamespace(path=self.path, headers=self.headers, body=body)
        reply = next((r for end, r in REPLIES.items() if self.path.endswith(end)), None)
        data = json.dumps(reply or {"error": {"message": f"No {self.path}"}}).encode()
        self.send_response(200 if reply else 404)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture
def cloud(monkeypatch):
    """Answers as Bedrock and Vertex do. No client may find or look for this machine's identity."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "GOOGLE_APPLICATION_CREDENTIALS",
    ):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(airflow):
    """Run a task on the connection `cloud`, with the default stack and a budget."""
    run = airflow.run(agent_dag(llm_conn_id="cloud", budget_usd=5, durable=True))
    usage = run.xcom("usage")
    assert (run.xcom(), usage["input_tokens"], Decimal(usage["cost"]) > 0) == ("Hi.", 1000, True)


def test_model_id_and_fallback_connections(airflow, provider):
    airflow.connect_model("broken", password="a-wrong-key", fallback_conn_ids=["spare"])
    extra = {"model": "openai-chat:gpt-4o"}
    airflow.connect("spare", "backstay_llm", host=f"{provider.url}/v1", password=KEY, extra=extra)
    run = airflow.agent(["Hi."], llm_conn_id="broken", model_id="anthropic:claude-haiku-4-5")
    assert run.xcom() == "Hi."
    assert [e.body["model"] for e in provider.exchanges] == ["claude-haiku-4-5", "gpt-4o"]
    assert ModelHook("broken", fallback_conn_ids=[]).get_conn().model_name == "claude-sonnet-4-6"


def test_an_azure_connection_takes_a_bare_model_name(airflow, provider):
    airflow.connect_model("azure", "pydanticai_azure", model="gpt-4o", api_version="2024-10-21")
    model = ModelHook("azure").get_conn()
    assert (model.model_id, model.client.api_key) == ("azure:gpt-4o", KEY)
    assert model.base_url.startswith(provider.url)
    assert model.client.default_query["api-version"] == "2024-10-21"


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"model": None}, "names no model"), ({"fallback_conn_ids": "b"}, "list of connection ids")],
)
def test_a_bad_connection_is_named(airflow, extra, message):
    airflow.connect_model("bad", **extra)
    with pytest.raises(ValueError, match=message):
        ModelHook("bad").get_conn()


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({}, {"aws_access_key_id": "AKID", "aws_secret_access_key": "aws-secret"}),
        ({"login": "AKID", "password": "aws-secret"}, {}),
    ],
    ids=["keys in the extra", "keys as the login"],
)
def test_bedrock(airflow, cloud, fields, extra):
    where = {"model": SONNET, "base_url": cloud.url, "region_name": "eu-west-1"}
    airflow.connect("cloud", "pydanticai_bedrock", **fields, extra=where | extra)
    ask(airflow)
    assert cloud.last.path == f"/model/{SONNET.replace(':', '%3A')}/converse"
    assert "Credential=AKID/" in cloud.last.headers["authorization"]
    assert "aws-secret" not in str(cloud.last.headers)
    assert "cachePoint" in cloud.last.body


def test_bedrock_with_an_api_key(airflow, cloud):
    """Only built: botocore sends a bearer token over nothing but HTTPS."""
    extra = {"model": SONNET, "base_url": cloud.url, "region_name": "eu-west-1", "api_key": "a-key"}
    airflow.connect("cloud", "pydanticai_bedrock", extra=extra)
    assert ModelHook("cloud").get_conn().client.meta.config.signature_version == "bearer"


@pytest.mark.parametrize("form", [dict, json.dumps], ids=["object", "pasted text"])
def test_vertex_with_a_service_account(airflow, cloud, form):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "client_email": "agent@shop.invalid",
        "project_id": "shop",
        "private_key": key.decode(),
        "token_uri": f"{cloud.url}/token",
    }
    extra = {"model": "gemini-3.8-flash", "location": "europe-west1", "base_url": cloud.url}
    airflow.connect(
        "cloud", "pydanticai_vertex", extra=extra | {"service_account_info": form(account)}
    )
    ask(airflow)
    assert cloud.last.headers["authorization"] == "Bearer google-token"
    assert "/projects/shop/locations/europe-west1/" in cloud.last.path


def test_vertex_with_an_api_key(airflow, cloud):
    extra = {"model": "gemini-3.8-flash", "api_key": "google-key", "base_url": cloud.url}
    airflow.connect("cloud", "pydanticai_vertex", extra=extra)
    ask(airflow)
    assert cloud.last.headers["x-goog-api-key"] == "google-key"


@pytest.mark.parametrize(
    ("kind", "extra", "message"),
    [
        ("pydanticai_vertex", {"model": "gemini-3.8-flash", "project": "shop"}, "worker's own"),
        ("pydanticai_bedrock", {"model": "openai:gpt-4o", "profile_name": "a"}, "profile_name"),
    ],
)
def test_credentials_are_never_passed_over(airflow, cloud, kind, extra, message):
    airflow.connect("cloud", kind, host=cloud.url, password="a-key", extra=extra)
    with pytest.raises(ValueError, match=message):
        ModelHook("cloud").get_conn()


def test_a_fallback_on_a_cloud_takes_no_other_providers_model(airflow, cloud):
    airflow.connect("spare", "pydanticai_bedrock", host=cloud.url, password="bedrock-key")
    with pytest.raises(ValueError, match="'spare' names no model"):
        ModelHook("llm", fallback_conn_ids=["spare"]).get_conn()


def test_a_connection_as_a_uri_keeps_its_port_and_path(airflow, provider, monkeypatch):
    place = provider.url.removeprefix("http://")
    uri = f"backstay-llm://http://:{KEY}@{place}/v1?model=openai-chat%3Agpt-4o"
    monkeypatch.setenv("AIRFLOW_CONN_URI", uri)
    monkeypatch.setenv("AIRFLOW_CONN_TOOLS", f"mcp://http://{place}/team/mcp")
    assert ModelHook("uri").get_conn().base_url == f"{provider.url}/v1/"
    assert MCPHook("tools").get_conn()["server"] == f"{provider.url}/team/mcp"


def test_a_host_needs_its_scheme_and_a_programs_variables_are_text(airflow):
    airflow.connect("split", "mcp", host="127.0.0.1", schema="https", port=8443)
    assert MCPHook("split").get_conn()["server"] == "https://127.0.0.1:8443"
    airflow.connect("bare", "mcp", host="localhost:8000")
    with pytest.raises(ValueError, match="'bare' must begin with https://"):
        MCPHook("bare").get_conn()
    airflow.connect("program", "mcp", extra={"command": "x", "env": {"PORT": 80, "ON": True}})
    assert MCPHook("program").get_conn()["env"] == {"PORT": "80", "ON": "true"}
