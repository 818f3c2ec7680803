"""Sample runs and a workspace for the demo's console. Only the model is scripted."""

from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, UserPromptPart

from backstay.agent import create_deep_agent
from backstay.capabilities.approvals.capability import Approvals
from backstay.capabilities.cost import CostTracking
from backstay.capabilities.files import DeepAgentDeps, StateBackend
from backstay.capabilities.threads import ArtifactWorkspace
from backstay.capabilities.waits import Waits
from backstay.runner.worker import Worker
from backstay.runtime import notes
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


class _CachingModel(ScriptedModel):
    """Reports the previous request as read from the cache, as a provider would."""

    async def request(self, messages: list[ModelMessage], *rest: Any) -> ModelResponse:
        response = await super().request(messages, *rest)
        sent = [m.usage.input_tokens for m in messages if isinstance(m, ModelResponse)]
        response.usage.cache_read_tokens = min(sent[-1], response.usage.input_tokens) if sent else 0
        return response


def send_mail(to: str, subject: str, body: str) -> str:
    """Send a mail."""
    return "This is the demo, so nothing was sent."


_PAST_END: list[Turn] = [
    "I only follow a script. For a real agent, run `backstay serve --agent module:name`."
] * 1000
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
    *_PAST_END,
]
agent = create_deep_agent(
    _CachingModel(_CHAT, model=_MODEL),
    tools=[send_mail],
    capabilities=[ArtifactWorkspace(), Approvals(ask=["send_mail"])],
    cost_tracking=CostTracking(budget_usd=5, account="launch", period="day"),
)


def _until_told(messages: list[ModelMessage]) -> str | Call:
    """Poll for a file that never comes, until a person gives a hint."""
    prompts = (part for it in messages for part in it.parts if isinstance(part, UserPromptPart))
    if sum(not notes.kind_of(prompt) for prompt in prompts) > 1:
        return "Understood. The export never came, so I have stopped waiting for it."
    return Call("read", file_path="export.csv")


_READS = [Call("read", file_path=path) for path in _LOGS]
_FINDING = "`billing` and `export` ran out of connections at 02:14. The others were healthy."
_SUBTASKS: dict[str, list[Turn]] = {
    f"Count the slow requests in logs/{name}.log": [
        Call("grep", pattern=r"took 8\d ms", path=f"logs/{name}.log"),
        "About one in nine took 80 ms or more.",
    ]
    for name in ("billing", "export")
}
# By run id: its task, its budget and its script.
_RUNS: dict[str, tuple[str, float, list[Turn]]] = {
    "summary": ("Summarise every service's log for the weekly report", 0.03, [*_READS, _FINDING]),
    "wait-for-export": ("Wait for the nightly export, then check it", 1, [_until_told] * 1000),
    "tidy-logs": (
        "Delete the logs that we no longer need",
        1,
        [Call("ask_user", question="How many days of logs should I keep?"), "Noted."],
    ),
    "watch-deploy": (
        "Tell me how the deploy of 2.0 went",
        1,
        [Call("wait_for_signal", key="deploy-2.0", timeout_seconds=86_400), "The wait is over."],
    ),
    "incident-0214": (
        "Find out what went wrong last night, and write it up",
        0.15,
        [
            ["First, where are the errors?", Call("grep", pattern="ERROR")],
            ["Two services failed in the same second. I'll read both.", _READS[0], _READS[3]],
            ["Was either slow before that?", *(Call("task", prompt=task) for task in _SUBTASKS)],
            ["Neither was. Now the services that they call.", _READS[4]],
            _READS[2],
            Call("write", file_path="incident.md", content=f"# Incident\n\n{_FINDING}\n"),
            f"{_FINDING} I wrote it up in `incident.md`.",
        ],
    ),
}


def worker_for(store: Store) -> Worker:
    """The worker of the sample runs. The console runs it too, so that they can go on."""
    scripts = {task: [*script, *_PAST_END] for task, _, script in _RUNS.values()} | _SUBTASKS
    model = _CachingModel(_PAST_END, model=_MODEL, tasks=scripts)
    return Worker(
        store,
        [create_deep_agent(model, name="ops", capabilities=[Approvals(), Waits()])],
        deps=lambda run: DeepAgentDeps(StateBackend(_LOGS)),
        capabilities=lambda run: [CostTracking(run.context.get("budget", 1))],
    )


async def fill(store: Store, actor: str) -> None:
    async with worker_for(store) as worker:
        for run_id, (task, budget, _) in _RUNS.items():
            await worker.submit("ops", task, run_id=run_id, context={"budget": budget})
            await worker.wait(run_id)

    ws = store.workspace("launch", actor=actor)
    await ws.write("plan.md", _PLAN)
    await ws.write("rollout.py", _ROLLOUT)
    await ws.write("legal/terms.md", "# Terms\n\nYou can ask for a refund within 14 days.\n")
    await ws.propose_only(path="legal/**")
    await ws.focus("main", ["plan.md", "legal/terms.md"])
    seq = await ws.post("main", "Announce the launch, and check that the terms match.")
    await store.write(turn_queue.ask, turn_queue.Address(ws.tenant, ws.name, "main"), seq)
