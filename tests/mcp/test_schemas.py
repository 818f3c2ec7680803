"""Tools whose schemas or names a provider would refuse."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic_ai import Agent
from pydantic_ai.profiles import InlineDefsJsonSchemaTransformer
from pydantic_ai.profiles.google import GoogleJsonSchemaTransformer
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from backstay.guards import ToolGuard
from backstay.testing import Call, ScriptedModel
from backstay.toolsets import MCPToolset, load_mcp_servers
from backstay.toolsets.mcp import schemas
from tests.mcp import plain
from tests.support.helpers import results
from tests.support.toolsets import answers, definitions

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
VALID = Draft202012Validator(
    Draft202012Validator.META_SCHEMA, format_checker=Draft202012Validator.FORMAT_CHECKER
)


def taking(**properties):
    return {"type": "object", "properties": properties}


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        for key in ("properties", "$defs", "patternProperties"):
            for inner in schema.get(key, {}).values():
                yield from subschemas(inner)
        for key in ("allOf", "anyOf", "oneOf", "prefixItems"):
            for inner in schema.get(key, ()):
                yield from subschemas(inner)
        for key in ("items", "additionalProperties", "not", "if", "then"):
            yield from subschemas(schema.get(key))


def assert_accepted(schema):
    """The rules behind the providers' errors."""
    VALID.validate(schema)
    assert schema["type"] == "object"
    assert not {"anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref"} & schema.keys()
    assert all(re.fullmatch(r"[\w.-]{1,64}", key, re.ASCII) for key in schema["properties"])
    for inner in subschemas(schema):
        assert "items" in inner or "array" not in inner.get("type", ())
        assert not re.search(r"\(\?[=!<]|\\p", inner.get("pattern", ""))
        if "$ref" in inner:
            assert inner["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        if "properties" in inner:
            assert set(inner.get("required", ())) <= inner["properties"].keys()
    for transformer in (OpenAIJsonSchemaTransformer, GoogleJsonSchemaTransformer):
        transformer(schema, strict=False).walk()
    InlineDefsJsonSchemaTransformer(schema).walk()


def kind(name, **properties):
    return taking(kind={"const": name}, **properties) | {"required": ["kind", *properties]}


TREE = taking(name=TEXT, children={"type": "array", "items": {"$ref": "#/definitions/Tree"}})
PATTERNS = {"a": "^x$", "b": r"^\p{L}+$", "c": "^(?!-)", "d": "^[[a]$", "e": r"[\w-.]"}
# Each has a schema, arguments that must still fit it, and arguments that still must not.
FAULTY = {
    "either": (
        taking(id=COUNT, path=TEXT) | {"anyOf": [{"required": ["id"]}, {"required": ["path"]}]},
        {"path": "a"},
        {"id": "a"},
    ),
    "union": ({"oneOf": [kind("a", n=COUNT), kind("b", s=TEXT)]}, {"kind": "b", "s": "x"}, {}),
    "both": (
        {"allOf": [taking(a=COUNT), {"properties": {"a": {"minimum": 1}}, "required": ["a"]}]},
        {"a": 1},
        {"a": 0},
    ),
    "optional": ({"anyOf": [taking(a=COUNT), {"type": "null"}]}, {"a": 1}, {"a": "x"}),
    "conditional": (
        taking(a=COUNT) | {"not": {"required": ["c"]}, "if": taking(), "then": taking(b=TEXT)},
        {"b": "x"},
        {"b": 1},
    ),
    "referred": (
        {"$ref": "#/definitions/Tree", "definitions": {"Tree": TREE}},
        {"children": [{"name": "x"}]},
        {"children": [{"name": 1}]},
    ),
    "recursive": (taking(n=COUNT, next={"$ref": "#"}), {"next": {}}, {"next": {"n": "x"}}),
    "reused": (taking(a=COUNT, b={"$ref": "#/properties/a"}), {"b": 1}, {"b": "x"}),
    "pasted": (
        taking(a={"$defs": {"N": COUNT}, **taking(n={"$ref": "#/$defs/N"})}),
        {"a": {"n": 1}},
        {"a": {"n": "x"}},
    ),
    "dangling": (
        taking(a={"$ref": "#/components/schemas/A"}, b={"$ref": "http://127.0.0.1/b"}, c=COUNT),
        {"a": 1, "b": []},
        {"c": "x"},
    ),
    "untyped": ({"properties": {"a": {"type": ["array", "null"]}}}, {"a": [1]}, {"a": 1}),
    "draft4": (
        taking(a={"type": "number", "minimum": 0, "exclusiveMinimum": True, "id": "#a"}),
        {"a": 0.1},
        {"a": 0},
    ),
    "draft3": (taking(a=TEXT | {"required": True}), {"a": "x"}, {}),
    "tuple": (
        taking(a={"type": "array", "items": [TEXT, COUNT], "additionalItems": False}),
        {"a": ["x", 1]},
        {"a": ["x", 1, 2]},
    ),
    "python": (
        taking(a={"type": "int", "maximum": "5"}, b={"type": "any"}, c="string", d=True)
        | {"required": None, "description": None},
        {"a": 5, "b": [], "c": "x", "d": 1},
        {"a": 6},
    ),
    "undeclared": ({"type": "OBJECT", "properties": [], "required": ["a", "a"]}, {"a": 1}, {}),
    "patterns": (
        taking(**{name: TEXT | {"pattern": pattern} for name, pattern in PATTERNS.items()}),
        {"a": "x", "b": "é"},
        {"a": "y"},
    ),
}


def listing(schemas_by_name):
    return [{"name": name, "inputSchema": it} for name, it in schemas_by_name.items()]


async def test_a_faulty_schema_is_mended_and_keeps_its_meaning(tmp_path, caplog):
    tools = listing({name: schema for name, (schema, *_) in FAULTY.items()})
    offered = await definitions(MCPToolset(**plain.planned(tmp_path, tools)))
    assert (list(offered), caplog.text) == (list(FAULTY), "")
    for name, (_, fitting, unfitting) in FAULTY.items():
        assert_accepted(schema := offered[name].parameters_json_schema)
        fits = Draft202012Validator(schema).is_valid
        assert (fits(fitting), fits(unfitting)) == (True, False), name
    assert "at least one of these forms: (id) or (path)" in offered["either"].description
    assert '(kind="a", n) or (kind="b", s)' in offered["union"].description
    assert '"not":{"required":["c"]}' in offered["conditional"].description
    assert "(?!-)" in offered["patterns"].parameters_json_schema["properties"]["c"]["description"]


def test_a_sound_schema_is_not_changed():
    sound = {
        "$defs": {"B": {"enum": ["x"], "type": "string"}, "A": taking(b={"$ref": "#/$defs/B"})},
        "properties": {
            "id": {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}], "default": None},
            "definitions": {"type": "array", "items": TEXT | {"pattern": r"^(?:\d|[a-f-])+\[$"}},
            "type": {"type": "object", "additionalProperties": True, "default": {"$ref": "data"}},
            "a.b": {"type": "number", "minimum": 0.5, "maximum": 9, "x-unit": "kg"},
        },
        "required": ["id"],
        "additionalProperties": False,
        "type": "object",
    }
    assert json.dumps(schemas.repair(sound).schema) == json.dumps(sound)


WORDS = st.sampled_from(
    ["a", "b[]", "object", "array", "string", "(?=", "#", "#/$defs/a", "#/properties/a", "1", ""]
)
KEYWORDS = st.sampled_from(
    """a b[] type properties required items prefixItems anyOf oneOf allOf not if then enum const
    $ref $defs $id $anchor additionalProperties patternProperties dependencies dependentRequired
    pattern minimum exclusiveMinimum multipleOf minItems description examples""".split()  # noqa: SIM905
)
ANYTHING = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=15,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(KEYWORDS, ANYTHING, max_size=4), ANYTHING, ANYTHING)
def test_any_schema_is_mended_or_left_out(top, argument, definition):
    try:
        mended = schemas.repair({"properties": {"a": argument}, "$defs": {"a": definition}} | top)
    except schemas.UnusableSchema:
        return
    assert_accepted(mended.schema)


async def test_one_broken_tool_does_not_cost_the_others(tmp_path, caplog):
    tools = [
        *listing(
            {"list": {"type": "array"}, "text": "none", "void": {"type": "null"}, "empty": {}}
        ),
        {"name": "bare", "description": 7, "annotations": {"readOnlyHint": True}},
        {"name": "odd", "inputSchema": taking(), "outputSchema": {"type": "array"}},
        {"name": "mute", "inputSchema": taking(), "outputSchema": taking(a={"$ref": "#/gone"})},
        {"inputSchema": taking()},
        *listing({"empty": taking(a=TEXT)}),
    ]
    async with MCPToolset(**plain.planned(tmp_path, tools), id="s", cache_tools=False) as toolset:
        offered = await definitions(toolset)
        assert await answers(toolset, Call("bare"), Call("mute")) == ["ran bare {}", "ran mute {}"]
    assert list(offered) == ["void", "empty", "bare", "odd", "mute"]
    assert offered["bare"].annotations.read_only
    assert sorted(caplog.messages) == [
        "The MCP server 's' has a tool 'list' that is left out: "
        "its arguments are of type array, not an object.",
        "The MCP server 's' has a tool 'text' that is left out: "
        "its input schema is not a JSON object.",
        "The MCP server 's' lists a tool that has no name, which is left out.",
        "The MCP server 's' lists the tool 'empty' more than once, so the last one counts.",
    ]


async def test_renamed_arguments_reach_guards_and_the_server_under_its_names(tmp_path):
    names = ["$filter", "ids[]", "ids__", "At<", "At>", "名前", "x" * 70, ""]
    schema = taking(**dict.fromkeys(names, COUNT)) | {"required": names}
    seen = []
    async with MCPToolset(**plain.planned(tmp_path, listing({"find": schema}))) as toolset:
        assert_accepted(offered := (await definitions(toolset))["find"].parameters_json_schema)
        call = Call("find", **{name: n for n, name in enumerate(offered["required"])})
        guard = ToolGuard(lambda tool, args: seen.append(args) or True)
        [answer] = await answers(toolset, call, capabilities=[guard])
    expected = {name: n for n, name in enumerate(names)}
    assert (answer, seen) == (f"ran find {json.dumps(expected)}", [expected])
    assert offered["required"][:1] == ["_filter"]


async def call_each(toolsets, model="anthropic:claude-sonnet-4-6"):
    """The server's name for each tool that is offered."""
    offered = {}
    noting = [it.filtered(lambda _, tool: offered.setdefault(tool.name, 1)) for it in toolsets]
    script = ScriptedModel([lambda _: [Call(name) for name in offered], "done"], model=model)
    ran = results(await Agent(script, toolsets=noting).run("go"))
    return dict(zip(offered, (text[4:-3] for text in ran), strict=True))


async def test_every_tool_gets_a_valid_name_of_its_own(tmp_path):
    names = [
        "who.am.i",
        "who_am_i_90b5b0",
        "a b",
        "a_b",
        "検索",
        "取得",
        "x" * 65,
        "x" * 66,
        "",
        "2fa",
    ]
    tools = listing(dict.fromkeys(names, taking()))
    async with MCPToolset(**plain.planned(tmp_path, tools)) as toolset:
        called = await call_each([toolset])
        for_gemini = await call_each([toolset], "google:gemini-2.5-pro")
    assert list(called.values()) == list(for_gemini.values()) == names
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in called)
    assert all(called[name] == name for name in ("who_am_i_90b5b0", "a_b", "2fa"))
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in for_gemini)


@pytest.mark.parametrize(
    ("servers", "kept"),
    [
        ({"東京": ["find"], "大阪": ["find"]}, "___find"),
        ({"git": ["hub_log"], "git hub": ["log", "push"]}, "git_hub_log"),
    ],
)
async def test_two_servers_of_a_file_never_give_one_name(tmp_path, servers, kept):
    entries = {
        server: plain.planned(tmp_path, listing(dict.fromkeys([*names, "a.b"], taking())))
        | {"excludeTools": ["a.b"]}
        for server, names in servers.items()
    }
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    called = await call_each(load_mcp_servers(path))
    names = [name for names in servers.values() for name in names]
    assert (sorted(called.values()), called[kept]) == (sorted(names), names[0])
