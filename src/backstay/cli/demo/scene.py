"""Sample runs and a workspace for the demo's console. Only the model is scripted."""

from contextlib import suppress
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from backstay.agent import create_deep_agent
from backstay.capabilities.approvals.capability import Approvals
from backstay.capabilities.cost import CostTracking
from backstay.capabilities.durable import Durable
from backstay.capabilities.files import DeepAgentDeps, StateBackend
from backstay.capabilities.threads import ArtifactWorkspace
from backstay.core.errors import RunStopped
from backstay.core.requests import RunPaused
from backstay.store import turn_queue
from backstay.testing import Call, ScriptedModel, Turn
from backstay.workspace import Store

_MODEL = "anthropic:claude-sonnet-4-6"
_SERVICES = ["billing", "search", "mail", "export", "auth", "upload"]
_LOGS = {
    f"logs/{name}.log": "".join(
        f"02:{n // 60:02}:{n % 60:02} {name} request {n} took {n * 37 % 90} ms\n"
        for n in range(120 + 40 * place)
    )
    + ("02:14:07 ERROR connection pool exhausted\n" if name in ("billing", "export") else "")
    for place, name in enumerate(_SERVICES)
}
_PLAN = """\
# Launch plan

Version 2.0 ships on **Friday**. The [refund terms](legal/terms.md) change with it.

## Before Friday

| Task | Owner | State |
|---|---|---|
| Release notes | Docs | Done |
| Load test | Platform | Running |

## Rollback

Run `deploy --to 1.9`, which takes about four minutes.
"""
_ROLLOUT = '''\
STAGES = [0.01, 0.1, 0.5, 1.0]


def next_stage(current: float, error_rate: float) -> float:
    """Go on while errors stay rare, and otherwise back to nobody."""
    if error_rate > 0.002:
        return 0.0
    return min(stage for stage in STAGES if stage > current or stage == 1)
'''


class _Caching(ScriptedModel):
    """Reports the previous request as read from the cache, as a provider would."""

    async def request(self, messages: list[ModelMessage], *rest: Any) -> ModelResponse:
        response = await super().request(messages, *rest)
        sent = [m.usage.input_tokens for m in messages if isinstance(m, ModelResponse)]
        response.usage.cache_read_tokens = min(sent[-1], response.usage.input_tokens) if sent else 0
        return response


def send_mail(to: str, subject: str, body: str) -> str:
    """Send a mail."""
    return "This is the demo, so nothing was sent."


_CHAT: list[Turn] = [
    [
        "I'll add the announcement to the plan. The terms are propose-only, so I'll propose that.",
        Call(
            "edit",
            file_path="plan.md",
            old_string="| Running |\n",
            new_string="| Running |\n| Announcement | Agent | Drafted |\n",
        ),
        Call(
            "propose",
            file_path="legal/terms.md",
            old_string="14 days",
            content="30 days",
            rationale="The announcement promises refunds for 30 days, and the terms still say 14.",
        ),
    ],
    Call(
        "send_mail",
        to="customers@example.com",
        subject="Version 2.0 ships on Friday",
        body="It is twice as fast, and refunds now last 30 days.",
    ),
    "The plan lists the announcement, and the new terms wait for your review.",
    *["I only follow a script. For a real agent, run `backstay serve --agent module:name`."] * 1000,
]
agent = create_deep_agent(
    _Caching(_CHAT, model=_MODEL),
    tools=[send_mail],
    capabilities=[ArtifactWorkspace(), Approvals(ask=["send_mail"])],
    cost_tracking=CostTracking(budget_usd=5, account="launch", period="day"),
)


async def fill(store: Store, actor: str) -> None:
    reads = [Call("read", file_path=path) for path in _LOGS]
    finding = "`billing` and `export` ran out of connections at 02:14. The others were healthy."
    digs = {
        f"Count the slow requests in logs/{name}.log": [
            Call("grep", pattern=r"took 8\d ms", path=f"logs/{name}.log"),
            "About one in nine took 80 ms or more.",
        ]
        for name in ("billing", "export")
    }
    await _run(store, "summary", "Summarise every service's log for the weekly report", 0.03, reads)
    await _run(
        store,
        "wait-for-export",
        "Wait for the nightly export, then check it",
        1,
        [Call("read", file_path="export.csv")] * 30,
    )
    await _run(
        store,
        "tidy-logs",
        "Delete the logs that we no longer need",
        1,
        [Call("ask_user", question="How many days of logs should I keep?"), "Noted."],
    )
    await _run(
        store,
        "incident-0214",
        "Find out what went wrong last night, and write it up",
        0.15,
        [
            ["First, where are the errors?", Call("grep", pattern="ERROR")],
            ["Two services failed in the same second. I'll read both.", reads[0], reads[3]],
            ["Was either slow before that?", *(Call("task", prompt=dig) for dig in digs)],
            ["Neither was. Now the services that they call.", reads[4]],
            reads[2],
            Call("write", file_path="incident.md", content=f"# Incident\n\n{finding}\n"),
            f"{finding} I wrote it up in `incident.md`.",
        ],
        tasks=digs,
    )

    ws = store.workspace("launch", actor=actor)
    await ws.write("plan.md", _PLAN)
    await ws.write("rollout.py", _ROLLOUT)
    await ws.write("legal/terms.md", "# Terms\n\nYou can ask for a refund within 14 days.\n")
    await ws.propose_only(path="legal/**")
    await ws.focus("main", ["plan.md", "legal/terms.md"])
    seq = await ws.post("main", "Announce the launch, and check that the terms match.")
    await store.write(turn_queue.ask, turn_queue.Address(ws.tenant, ws.name, "main"), seq)


async def _run(
    store: Store, run_id: str, task: str, budget: float, script: Any, **options: Any
) -> None:
    worker = create_deep_agent(
        _Caching(script, model=_MODEL, **options),
        capabilities=[Approvals()],
        cost_tracking=CostTracking(budget_usd=budget),
        durable=Durable(store),
    )
    with suppress(RunPaused, RunStopped):
        await worker.run(task, deps=DeepAgentDeps(StateBackend(_LOGS)), run_id=run_id)
