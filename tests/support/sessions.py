"""Scripted turns in a shared workspace."""

from pydantic_ai.messages import ModelResponse

from backstay import ArtifactWorkspace, Session, create_deep_agent
from backstay.testing import Call, ScriptedModel

PLAN = "".join(f"item {n}\n" for n in range(1, 6))


def edit(old, new):
    return Call("edit", file_path="plan.md", old_string=old, new_string=new)


def then(action, reply):
    """A turn of the script during which someone does something."""

    async def step(messages):
        await action()
        return reply

    return step


async def turn(ws, *script, thread="t1", focus=("plan.md",), build=create_deep_agent, **options):
    """Run one more turn of the thread, which ends with "done"."""
    session = await Session.start(ws, thread=thread, focus=focus)
    earlier = [m.provider_response_id for m in await session.messages() if m.kind == "response"]
    played = int(earlier[-1].rpartition("-")[2]) + 1 if earlier else 0
    model = ScriptedModel([*[""] * played, *script, "done"])
    agent = build(model, capabilities=[ArtifactWorkspace()], **options)
    return await agent.run("go", deps=session)


def parts(result):
    messages = result if isinstance(result, list) else result.new_messages()
    return [part for m in messages if not isinstance(m, ModelResponse) for part in m.parts]


def answers(result):
    kinds = ("tool-return", "retry-prompt")
    return [str(part.content) for part in parts(result) if part.part_kind in kinds]


def told(result):
    """The notes and messages that the model was sent."""
    said = (part.content for part in parts(result) if part.part_kind == "user-prompt")
    texts = (content if isinstance(content, str) else content[0].content for content in said)
    return [text for text in texts if text.startswith(("<workspace_note", "<thread_message"))]


async def kinds(ws, after=0):
    return [e.kind for e in await ws.events(after=after) if e.kind != "thread.focus"]
