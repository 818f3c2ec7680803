"""What the tests of looking back share."""

import json

from backstay import Durable, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import command

PRICED = "anthropic:claude-sonnet-4-6"


def build(store, script, *, tasks=None, window=200_000, tenant="default", **options):
    model = ScriptedModel(script, tasks=tasks, model=PRICED, context_window=window)
    return create_deep_agent(model, durable=Durable(store, tenant=tenant), **options)


def page(n: int) -> str:
    """Fetch a page."""
    return "".join(f"page {n}, line {line}: {n * line * 7919 % 10007}\n" for line in range(60))


def write(path, content):
    return Call("write", file_path=path, content=content)


def edit(path, old, new):
    return Call("edit", file_path=path, old_string=old, new_string=new)


def said(store, *arguments):
    return command(*map(str, arguments), "--store", getattr(store, "location", store.name)).stdout


def shown(store, *arguments):
    return json.loads(said(store, "show", *arguments, "--json"))


def outcomes(store, run_id, step):
    return [(c["outcome"], c.get("result")) for c in shown(store, run_id, "--step", step)["calls"]]


def parts_of(request):
    return [part for message in request["messages"] for part in message["parts"]]
