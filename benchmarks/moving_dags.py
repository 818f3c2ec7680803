"""How many example Dags of apache-airflow-providers-common-ai run on Backstay.

    python -m benchmarks.moving_dags [PART_OF_A_DAG_ID ...]

Run it in a copy of the environment that `.ci/airflow` builds, with the peer and what its examples
import: its extra `skills`, Airflow's providers `http` and `amazon`, `s3fs`, `moto[server]`,
`pydantic-ai-harness[codemode]`, `datafusion` and `pyarrow`. The examples are read from the
installed package, and only their imports are changed, in memory. `moving_services` has all that
they reach.

A Dag counts if it succeeds, all its agent tasks are Backstay's, and the model's calls of their
tools return what the services hold.

The provider's web search is offered but not played, and the three tools with which
`example_aip_progress_tracker_skills` would reach Confluence and GitHub are not called.
"""

import ast
import json
import sys
import tempfile
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType

from backstay.testing import Call
from benchmarks import moving_services
from benchmarks.moving_services import MARK

PEER = "airflow.providers.common.ai"
OURS = {
    **{name: name for name in ("AgentOperator", "HookToolset", "MCPToolset", "SQLToolset")},
    "ObjectStorageToolset": "ObjectStorageToolset",
    "PydanticAIHook": "ModelHook",
    "AirflowDurability": "TaskDurability",
}
NOT_RUN = {
    **dict.fromkeys(
        ("example_sandbox_agent_investigation", "example_sandbox_attach"), "needs Modal's cloud"
    ),
    **dict.fromkeys(
        ("example_sandbox_agent_local", "example_sandbox_agent_export"), "needs Docker Sandboxes"
    ),
}
QUERY = "SELECT region FROM orders"
# The model calls each of these tools that it is offered, in order, and must get the text back.
CALLS = {
    "search_tools": ({"queries": ["read key"]}, "s3_"),
    "query": ({"sql": QUERY}, MARK),
    "run_code": ({"code": f"await query(sql={QUERY!r})"}, MARK),
    "http_run": ({"endpoint": "status", "json": {"full": True}}, MARK),
    "get_package": ({"name": "backstay"}, MARK),
    "s3_list_keys": ({"from_datetime": "2020-01-01T00:00:00Z"}, "september.txt"),
    "s3_read_key": ({"key": "finance/september.txt"}, MARK),
    **{f"{it}list_files": ({}, "september.txt") for it in ("", "reports_")},
    **{f"{it}read_file": ({"path": "september.txt"}, MARK) for it in ("", "reports_")},
    **{f"{it}get_forecast": ({}, MARK) for it in ("", "weather_", "code_")},
    "load_skill": ({"skill_name": "sql-reporting"}, "SQL"),
    "write_memory": ({"content": "The warehouse was down."}, "MEMORY"),
    "lookup_order": ({"order_id": 7}, "lost"),
    "refund_order": ({"order_id": 7, "amount": 42, "reason": "lost"}, "refunded"),
}


class Imports(ast.NodeTransformer):
    """Takes from `backstay.airflow` the names that it has, and leaves the rest as they are."""

    def visit_ImportFrom(self, node):
        names = OURS if (node.module or "").startswith(PEER) else {}
        names = {"task": "task"} if (node.module or "").endswith("sdk") else names
        moved = [
            ast.alias(names[a.name], a.asname or a.name) for a in node.names if a.name in names
        ]
        node.names = [alias for alias in node.names if alias.name not in names]
        return [it for it in (node, ast.ImportFrom("backstay.airflow", moved, 0)) if it.names]


def examples():
    """Each Dag with an agent: its file, its id, and whether that is in an agent task."""
    package = distribution("apache-airflow-providers-common-ai")
    folder = Path(package.locate_file(f"{PEER.replace('.', '/')}/example_dags"))
    for file in sorted(folder.glob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if any(ast.unparse(it).startswith("dag") for it in getattr(node, "decorator_list", ())):
                code = ast.unparse(node)
                if "AgentOperator(" in code or "@task.agent(" in code:
                    yield file, node.name, True
                elif "PydanticAIHook" in code:
                    yield file, node.name, False


@cache
def dags_in(file):
    from airflow.sdk.definitions._internal.contextmanager import DagContext

    tree = ast.fix_missing_locations(Imports().visit(ast.parse(file.read_text())))
    module = sys.modules[file.stem] = ModuleType(file.stem)
    module.__file__, DagContext.current_autoregister_module_name = str(file), file.stem
    exec(compile(tree, file, "exec"), vars(module))
    return {dag.dag_id: dag for dag, _ in DagContext.autoregistered_dags}


def reply(results, body):
    """The model. It notes in `results` what each of its calls has returned."""
    blocks = [block for message in body["messages"] for block in message["content"]]
    called = {block["id"]: block["name"] for block in blocks if block["type"] == "tool_use"}
    for block in blocks:
        if block["type"] == "tool_result" and (name := called[block["tool_use_id"]]) in CALLS:
            results[name] = not block.get("is_error"), json.dumps(block["content"])
    tools = {tool["name"]: tool.get("input_schema") for tool in body.get("tools", ())}
    for name, (arguments, _) in CALLS.items():
        if name in tools and name not in called.values():
            if name == "query" and "check_query" not in tools:  # DataFusion's
                arguments = {"sql": "SELECT region FROM sales"}
            known = tools[name].get("properties", {})
            is_open = tools[name].get("additionalProperties", True) is not False
            return Call(name, **{k: it for k, it in arguments.items() if k in known or is_open})
    if schema := tools.get("final_result"):
        return Call("final_result", **sample(schema, schema.get("$defs", {})))
    return "Done."


def sample(schema, definitions):
    """A value that fits the schema."""
    if "$ref" in schema:
        return sample(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return sample(choices[0], definitions)
    if "enum" in schema or "const" in schema:
        return schema.get("const") or schema["enum"][0]
    if schema["type"] == "object":
        return {name: sample(it, definitions) for name, it in schema.get("properties", {}).items()}
    return {"string": "text", "array": [], "boolean": True}.get(schema["type"], 1)


def run(airflow, dag, *, has_agent_task):
    """Run the Dag. Returns why it does not count, or None, and the tools that were called."""
    from backstay.airflow import AgentOperator
    from backstay.airflow.serialization import unwrap

    agents = [task for task in dag.tasks if hasattr(task, "toolsets")]
    if has_agent_task and not (agents and all(isinstance(it, AgentOperator) for it in agents)):
        return "its agent task is not Backstay's", []
    results = {}
    airflow.provider.play([partial(reply, results)] * 50)
    outcome = airflow.run(dag, answers=["Approve"] * 3)
    for name, (is_fine, text) in results.items():
        if not (is_fine and CALLS[name][1] in text):
            return f"{name} returned {text[:300]}", results
    if outcome.dag_state != "success" or not airflow.provider.served:
        return "a task failed", results
    if not results and any(unwrap(agent.toolsets) for agent in agents):
        return "none of its tools was called", results
    return None, results


def peer_parts(dag):
    """The peer's own classes that the Dag's agents still use, also as base classes."""
    from backstay.airflow.serialization import unwrap

    toolsets = [it for task in dag.tasks for it in unwrap(getattr(task, "toolsets", None)) or ()]
    kinds = (kind for it in toolsets for kind in type(it).__mro__)
    return sorted({kind.__name__ for kind in kinds if kind.__module__.startswith(PEER)})


def main(wanted):
    counts = {True: [], False: []}
    _, log_name = tempfile.mkstemp(prefix="moving-dags-", suffix=".log")
    with ExitStack() as stack:
        show, log = partial(print, file=sys.stdout, flush=True), open(log_name, "w")  # noqa: SIM115
        for manager in (log, redirect_stdout(log), redirect_stderr(log)):
            stack.enter_context(manager)
        airflow = moving_services.start(stack)
        for file, dag_id, has_agent_task in examples():
            if wanted and not any(part in dag_id for part in wanted):
                continue
            fault, tools, kept = NOT_RUN.get(dag_id), [], []
            try:
                if not fault:
                    kept = peer_parts(dag := dags_in(file)[dag_id])
                    fault, tools = run(airflow, dag, has_agent_task=has_agent_task)
            except Exception as error:
                fault = repr(error)
                traceback.print_exc()
            counts[has_agent_task].append(not fault)
            notes = [fault or ", ".join(tools), *(f"with the peer's {name}" for name in kept)]
            show(f"{'NO' if fault else 'ok'}  {dag_id:48} {'; '.join(filter(None, notes))}")
    for has_agent_task, kind in ((True, "an agent task"), (False, "an agent in a plain task")):
        print(f"{sum(counts[has_agent_task])} of {len(counts[has_agent_task])} Dags with {kind}")
    print(f"The log is in {log_name}")


if __name__ == "__main__":
    main(sys.argv[1:])
