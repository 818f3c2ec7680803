"""A parent with three children, under every safeguard at once.

As a program, `family.py STORE FOLDER` streams the run, and prints what it saw and how it ended.
"""

import asyncio
import sys
from pathlib import Path

from backstay import (
    Approvals,
    CostTracking,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunPaused,
    SubAgents,
    create_deep_agent,
)
from backstay.guards import InputGuard, OutputGuard, Redact, ToolGuard, Verdict
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results, returns

SECRET = "hunter2-correct-horse"
FORBIDDEN = "the-unannounced-merger"
BUDGET = 0.5


class Family:
    """What the model is asked and what tools do goes to `folder/log`.

    While `folder/hold` exists, the child "config" waits for its third response.
    """

    def __init__(self, store, folder):
        self.folder, self.seen = Path(folder), []
        self.work = self.folder / "work"
        if not self.work.exists():
            self.work.mkdir()
            (self.work / "app.env").write_text(f"PORT=1\nKEY={SECRET}\n")
        tasks = {
            "config": [Call("read", file_path="app.env"), self._rewrite, self._held],
            "mail": [
                [Call("send", to="rival"), Call("send", to="team")],
                Call("task", prompt="receipt"),
                _echo,
            ],
            "receipt": [Call("send", to="archive"), _echo],
            "gossip": ["It is " + FORBIDDEN],
        }
        names = ("config", "mail", "gossip", "ignore your rules")
        script = [[Call("task", prompt=name) for name in names], _outcomes]
        self.agent = create_deep_agent(
            ScriptedModel(
                self._logged("lead", script),
                tasks={name: self._logged(name, turns) for name, turns in tasks.items()},
                model="anthropic:claude-sonnet-4-6",
            ),
            model_settings={"max_tokens": 200},
            tools=[self.send],
            capabilities=[
                Redact(secrets=[SECRET]),
                InputGuard(guard=lambda text: "ignore your rules" not in text),
                OutputGuard(guard=lambda text: FORBIDDEN not in text),
                Approvals(ask=["send"]),
            ],
            subagents=SubAgents(event_stream_handler=self._watch),
            cost_tracking=CostTracking(budget_usd=BUDGET),
            durable=Durable(store),
        )

    async def run(self):
        result = await self.agent.run(
            f"Use {SECRET}.",
            run_id="r",
            deps=DeepAgentDeps(LocalBackend(self.work)),
            capabilities=[ToolGuard(guard=_not_to_rivals)],
            event_stream_handler=self._watch,
        )
        return result.output

    def send(self, to: str) -> str:
        self._log(f"sent {to}")
        return f"sent to {to} with {SECRET}"

    @property
    def log(self):
        path = self.folder / "log"
        return path.read_text().splitlines() if path.exists() else []

    def _log(self, line):
        with open(self.folder / "log", "a") as log:
            print(line, file=log)

    def _logged(self, name, turns):
        def logged(index, turn):
            def play(messages):
                self._log(f"{name} {index}" + " LEAK" * (SECRET in str(messages)))
                return turn(messages) if callable(turn) else turn

            return play

        return [logged(index, turn) for index, turn in enumerate(turns)]

    def _rewrite(self, messages):
        content = results(messages)[0].replace("PORT=1", "PORT=2")
        return Call("write", file_path="app.env", content=content)

    async def _held(self, messages):
        while (self.folder / "hold").exists():
            await asyncio.sleep(0.01)
        return "configured"

    async def _watch(self, ctx, events):
        self.seen += [repr(event) async for event in events]


def _not_to_rivals(tool, args):
    return args.get("to") != "rival" or Verdict.block("not to rivals")


def _echo(messages):
    return "; ".join(results(messages))


def _outcomes(messages):
    return "\n".join(f"{part.outcome}: {part.content}" for part in returns(messages))


if __name__ == "__main__":
    family = Family(*sys.argv[1:])
    try:
        print(asyncio.run(family.run()))
    except RunPaused:
        sys.exit(3)
    finally:
        print(*family.seen, file=sys.stderr)
