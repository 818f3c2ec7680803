from backstay import create_deep_agent
from backstay.testing import Call
from tests.support.helpers import drain
from tests.support.provider import Fault

ANSWER = "First back up the data, then migrate the schema, and last of all restart the service."


def said(text, reason=None):
    return Fault("said", text=text, reason=reason)


def paying(provider, protocol="anthropic", *, steps=2, **options):
    """A durable agent that pays some times and answers; and the payments that were made."""
    paid = []

    def pay(n: int) -> str:
        paid.append(n)
        return f"Paid {n}."

    provider.script = [*(Call("pay", n=n) for n in range(steps)), ANSWER]
    options = {"durable": True, **options}
    return create_deep_agent(provider.model(protocol), tools=[pay], **options), paid


def after_payments(provider, *faults):
    """These faults meet the request for the answer."""
    faults = list(faults)
    provider.fault_for = lambda body: faults.pop(0) if faults and "Paid 1" in str(body) else None


async def by_run(agent):
    return (await agent.run("go", run_id="r")).output


async def by_events(agent):
    return (await agent.run("go", run_id="r", event_stream_handler=drain)).output


async def by_run_stream(agent):
    async with agent.run_stream("go", run_id="r") as result:
        return await result.get_output()


async def by_nodes(agent):
    async with agent.iter("go", run_id="r") as run:
        async for node in run:
            if agent.is_model_request_node(node) or agent.is_call_tools_node(node):
                async with node.stream(run.ctx) as events:
                    await drain(None, events)
    return run.result.output


WAYS = [by_run, by_events, by_run_stream, by_nodes]
