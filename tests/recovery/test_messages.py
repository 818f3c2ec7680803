"""An error is a few plain lines, in the command and on the run's record."""

import json

import pytest
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelHTTPError, OutputTokenLimitExceeded
from pydantic_ai.models.fallback import FallbackModel

from backstay import Store, create_deep_agent
from backstay.store import runs
from backstay.testing import Call, ScriptedModel
from tests.recovery.support import said
from tests.support.helpers import backstay
from tests.support.provider import Fault

INNER = json.dumps({"error": {"message": "No such parameter."}})
BODIES = [
    {"error": {"message": "No such parameter.", "type": "invalid_request_error"}},
    {"error": "No such parameter."},
    {"detail": [{"loc": ["body"], "msg": "No such parameter."}]},
    [{"error": {"code": 400, "message": "No such parameter."}}],
    {"error": {"message": "Provider returned error", "metadata": {"raw": INNER}}},
    "<html><body><h1>No such parameter.</h1></body></html>",
]


def recorded(run_id):
    return Store().read_sync(runs.detail, run_id, "outcome")["error"]


@pytest.mark.parametrize("body", BODIES)
async def test_the_providers_own_sentence_is_found(provider, protocol, body):
    provider.faults.append(Fault(400, body=body))
    with pytest.raises(ModelHTTPError):
        await create_deep_agent(provider.model(protocol), durable=True).run("go", run_id="r")
    first, advice = recorded("r").splitlines()
    assert first.endswith("failed (HTTP 400): No such parameter.")
    assert advice.startswith("Resume")


async def test_the_advice_after_a_cut_answer_names_only_what_resume_takes(provider):
    provider.script = ["Done."]
    provider.faults.extend([said("", "length")] * 2)
    with pytest.raises(OutputTokenLimitExceeded):
        await create_deep_agent(provider.model(), durable=True).run("go", run_id="r")
    assert ("max_tokens" in recorded("r"), "with a hint" in recorded("r")) == (False, True)


async def test_each_model_of_a_chain_has_its_line(provider):
    provider.faults.extend([Fault(404), Fault(402)])
    model = FallbackModel(provider.model(), provider.model("openai"))
    with pytest.raises(FallbackExceptionGroup):
        await create_deep_agent(model, durable=True).run("go", run_id="r")
    lines = recorded("r").splitlines()
    assert ["HTTP 404" in lines[0], "HTTP 402" in lines[1], "credit" in lines[2]] == [True] * 3


async def test_the_inner_cause_of_a_group_and_a_chain_is_named():
    def sync() -> None:
        try:
            raise ConnectionRefusedError("The mirror is down.")
        except OSError as error:
            failure = RuntimeError("The sync failed.")
            failure.__cause__ = error
        raise ExceptionGroup("unhandled errors in a TaskGroup", [failure])

    agent = create_deep_agent(ScriptedModel([Call("sync")]), tools=[sync], durable=True)
    with pytest.raises(ExceptionGroup):
        await agent.run("go", run_id="r")
    assert recorded("r").splitlines() == [
        "RuntimeError: The sync failed.",
        "Caused by: ConnectionRefusedError: The mirror is down.",
    ]


@pytest.mark.slow
def test_the_resume_that_the_command_advises_works(provider, tmp_path):
    provider.script = ["Done."]
    provider.faults.append(said("", "refusal"))
    failed = backstay("run", "go", "--id", "r", env=provider.env(), cwd=tmp_path)
    assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 3)
    advised = failed.stderr.splitlines()[-1].split()[4:]
    other = {**provider.env(), **provider.env("openai")}
    done = backstay(*advised, "A hint.", "-m", "openai-chat:gpt-4o", env=other, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert provider.exchanges[-1].body["model"] == "gpt-4o"


@pytest.mark.slow
def test_a_chat_goes_on_after_a_refusal_and_exits_as_its_last_turn_did(provider, tmp_path):
    provider.script = ["Fine."] * 3
    provider.fault_for = lambda body: "taboo" in str(body) and said("", "refusal")
    options = {"env": provider.env(), "cwd": tmp_path}
    assert backstay("chat", stdin="hello\ntaboo\n", **options).returncode == 1
    later = backstay("chat", "--continue", stdin="something else\n", **options)
    assert (later.returncode, later.stdout) == (0, "Fine.\n")
