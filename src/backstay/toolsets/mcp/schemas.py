"""Rewriting a tool's input schema into one that Anthropic, OpenAI and Gemini all accept.

A provider refuses the whole request for one such schema. The server still checks each call against
its own, so a constraint that has to go is told to the model in words. A sound schema is unchanged.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import re2
from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from backstay.core.tool_names import argument_names

Schema = dict[str, Any]

_TYPES = {
    **{name: name for name in ("object", "array", "string", "number", "integer", "boolean")},
    **dict.fromkeys(("null", "none"), "null"),
    **dict.fromkeys(("dict", "map"), "object"),
    **dict.fromkeys(("list", "tuple"), "array"),
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("int", "long"), "integer"),
    "bool": "boolean",
}
_VALUE_TYPES: dict[str, Any] = {
    "title description format $comment contentEncoding contentMediaType pattern": str,
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf": int | FiniteFloat,
    "minLength maxLength minItems maxItems minContains maxContains": NonNegativeInt,
    "minProperties maxProperties": NonNegativeInt,
    "uniqueItems deprecated readOnly writeOnly": bool,
    "enum examples": list[Any],
}
_VALUES = {key: TypeAdapter(kind) for keys, kind in _VALUE_TYPES.items() for key in keys.split()}
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_SCHEMA_LISTS = (*_COMBINATORS, "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_SCHEMAS = ("items", "not", "if", "then", "else", "contains", "propertyNames", "contentSchema")
_SCHEMAS_OR_FLAGS = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")
_DEFINITIONS = ("$defs", "definitions")
# Every reference is rewritten to point into the top-level `$defs`, which leaves these no use.
_IDENTIFIERS = ("$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DROPPED = (*_DEFINITIONS, *_IDENTIFIERS, "$schema", "$vocabulary")
_NOT_AT_THE_TOP = ("not", "enum", "const", "if", "then", "else")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas")

# Unicode classes, groups other than plain ones, and what some engines take for set operations.
_UNPORTABLE = re.compile(r"\\[pP]|\(\?(?!:)|\[[^\[\]]*(?:\[|--|&&|~~|\|\|)")
_QUIET = re2.Options()
_QUIET.log_errors = False


class UnusableSchema(ValueError):
    """No call could fit the schema, or it cannot be read."""


@dataclass
class RepairedSchema:
    schema: Schema
    notes: list[str]
    """The top-level constraints that were taken out, as sentences for the tool's description."""
    server_names: dict[str, str]
    """The server's name for each argument that was renamed."""


def repair(schema: object) -> RepairedSchema:
    """Rewrite an input schema. A missing one stands for a tool with no arguments."""
    if schema in (None, True, []):
        schema = {}
    if not isinstance(schema, dict):
        raise UnusableSchema("its input schema is not a JSON object")
    try:
        normalizer = _Normalizer(schema)
        root, definitions = normalizer.run()
        if not _may_be_object(root) and root["type"] != "null":
            raise UnusableSchema(f"its arguments are of type {root['type']}, not an object")
        flat = _Flattener(definitions).flatten(root)
    except RecursionError:
        raise UnusableSchema("its input schema is nested too deeply") from None

    renamed = argument_names(flat.properties)
    top = flat.keywords | {"type": "object"}
    top["properties"] = {
        renamed.get(name, name): _with_note(it, f"Stands for `{name}`.") if name in renamed else it
        for name, it in flat.properties.items()
    }
    if flat.required or "required" in top:
        top["required"] = [renamed.get(name, name) for name in flat.required]
    if renamed:
        flat.notes += _as_notes({key: top.pop(key) for key in _DEPENDENCIES if key in top})
        top.pop("propertyNames", None)
    if used := _used(definitions, [top, flat.notes]):
        top["$defs"] = used
    in_order = {key: top[key] for key in schema if key in top} | top
    return RepairedSchema(in_order, flat.notes, {new: old for old, new in renamed.items()})


def _used(definitions: dict[str, Schema], start: object) -> dict[str, Schema]:
    """Leave out the definitions that were merged into the top level and are needed nowhere else."""
    used, pending = set(), [start]
    while pending:
        for name in re.findall(r"#/\$defs/([\w.-]+)", json.dumps(pending.pop())):
            if name in definitions and name not in used:
                used.add(name)
                pending.append(definitions[name])
    return {name: it for name, it in definitions.items() if name in used}


class _Normalizer:
    """Turns any draft of JSON Schema, and common mistakes in it, into valid draft 2020-12."""

    def __init__(self, document: Schema) -> None:
        self._document = document
        self._by_name = dict(_named_schemas(document))
        self._names: dict[int, str] = {}
        self._targets: dict[str, object] = {}
        self._pending: list[str] = []

    def run(self) -> tuple[Schema, dict[str, Schema]]:
        """Return the top-level schema, and the definitions that it refers to."""
        root, definitions = self._schema(self._document), {}
        for name in self._pending:  # it grows as definitions refer to others
            definitions[name] = self._schema(self._targets[name])
        given = self._document.get("$defs")
        order = [name for name in given if name in definitions] if isinstance(given, dict) else []
        return root, {name: definitions[name] for name in order} | definitions

    def _schema(self, given: object) -> Schema:
        if given is False:
            return {"not": {}}
        if isinstance(given, str):  # a type's name in place of a schema
            given = {"type": given}
        if not isinstance(given, dict):
            return {}
        given = _from_older_drafts(given)
        schema: Schema = {}
        for key, value in given.items():
            if key in _REFERENCES:
                if (name := self._definition(value)) is not None:
                    schema["$ref"] = f"#/$defs/{name}"
            elif key in ("const", "default"):
                schema[key] = value
            elif key not in _DROPPED and value is not None:
                if (repaired := self._value(key, value)) is not None:
                    schema[key] = repaired

        if "pattern" in schema and not _is_portable(pattern := schema["pattern"]):
            del schema["pattern"]
            schema = _with_note(schema, f"Must match the regular expression {pattern}")
        if not all(map(_is_portable, schema.get("patternProperties", ()))):
            schema.pop("additionalProperties", None)
            [note] = _as_notes({"patternProperties": schema.pop("patternProperties")})
            schema = _with_note(schema, note)
        if "array" in _types(schema) or "prefixItems" in schema:
            schema.setdefault("items", {})
        if "properties" in schema or "object" in _types(schema):
            _declare_required(schema)
        return schema

    def _value(self, key: str, value: Any) -> Any:
        """Return a keyword's value in its valid form, or None if it has none."""
        if key == "type":
            given = value if isinstance(value, list) else [value]
            names = list(dict.fromkeys(_TYPES.get(str(name).lower()) for name in given))
            if not names or None in names:  # such as "any"
                return None
            return names if isinstance(value, list) else names[0]
        if key in _SCHEMAS_OR_FLAGS and isinstance(value, bool):
            return value
        if key in _SCHEMAS or key in _SCHEMAS_OR_FLAGS:
            return self._schema(value)
        if key in _SCHEMA_LISTS:
            return list(map(self._schema, value if isinstance(value, list) else [value])) or None
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            offered = (name for name in value if value[name] is not False or key != "properties")
            return {name: self._schema(value[name]) for name in offered}
        if key == "required":
            return _names(value)
        if key == "dependentRequired" and isinstance(value, dict):
            return {name: _names(others) or [] for name, others in value.items()}
        if key in _VALUES:
            with suppress(ValidationError):
                value = _VALUES[key].validate_python(value)
                is_void = value == [] if key == "enum" else key == "multipleOf" and value <= 0
                return None if is_void else value
        is_known = key in _VALUES or key in _SCHEMA_MAPS or key == "dependentRequired"
        return None if is_known else value

    def _definition(self, reference: object) -> str | None:
        """Return the name in `$defs` for a reference's target, or None if it has no target."""
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        tokens = [unquote(t).replace("~1", "/").replace("~0", "~") for t in fragment.split("/")]
        label = tokens[-1] or address
        target: Any = self._by_name.get(address) if address else self._document
        for token in tokens[1:] if not tokens[0] else tokens:
            try:
                target = target[int(token) if isinstance(target, list) else token]
            except (LookupError, TypeError, ValueError):
                target = None
        if not isinstance(target, dict):
            # An anchor, or a definition that was moved when its schema was put inside another.
            target = self._by_name.get(label)
        if target is None:
            return None
        if id(target) not in self._names:
            name = re.sub(r"[^\w.-]", "_", label, flags=re.ASCII) or "root"
            if name in self._targets:
                name = f"{name}_{len(self._targets)}"
            while name in self._targets:
                name += "_"
            self._names[id(target)], self._targets[name] = name, target
            self._pending.append(name)
        return self._names[id(target)]


def _named_schemas(value: object) -> Iterator[tuple[str, Schema]]:
    """Yield every definition, and every schema with an id or anchor. Outer ones come last."""
    if isinstance(value, list):
        for inner in value:
            yield from _named_schemas(inner)
    elif isinstance(value, dict):
        yield from _named_schemas(list(value.values()))
        for key in _IDENTIFIERS:
            if isinstance(value.get(key), str):
                yield value[key].strip("#"), value
        for key in _DEFINITIONS:
            if isinstance(value.get(key), dict):
                yield from ((n, it) for n, it in value[key].items() if isinstance(it, dict))


def _from_older_drafts(given: Schema) -> Schema:
    """Respell the keywords of drafts 3 to 7 whose meaning or form has changed."""
    schema = dict(given)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)

    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], rest
    if schema.get("items") is False:
        members = schema.get("prefixItems")
        schema |= {"items": {}, "maxItems": len(members) if isinstance(members, list) else 0}

    if isinstance(dependencies := schema.pop("dependencies", None), dict):
        for key, kind in zip(_DEPENDENCIES, (list, dict), strict=True):
            if found := {name: it for name, it in dependencies.items() if isinstance(it, kind)}:
                schema[key] = found

    if isinstance(properties := schema.get("properties"), dict):
        schemas = ((name, it) for name, it in properties.items() if isinstance(it, dict))
        if flagged := [name for name, it in schemas if it.get("required") is True]:
            schema["required"] = [*(_names(schema.get("required")) or ()), *flagged]
    return schema


def _declare_required(schema: Schema) -> None:
    """Gemini refuses a required property that is not declared."""
    for name in schema.get("required", ()):
        if name not in schema.get("properties", ()):
            others = schema.get("additionalProperties")
            schema.setdefault("properties", {})[name] = others if isinstance(others, dict) else {}


def _is_portable(pattern: str) -> bool:
    """Whether every provider's regular expression engine takes the pattern."""
    if _UNPORTABLE.search(re.sub(r"\\[^pP]", "x", pattern)):
        return False
    try:
        re2.compile(pattern, _QUIET)
        re.compile(pattern)
    except (re2.error, re.error, OverflowError):
        return False
    return True


@dataclass
class _FlatObject:
    """An object's schema with no reference or combinator at its top."""

    keywords: Schema = field(default_factory=dict)
    properties: dict[str, Schema] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Flattener:
    """Merges top-level references and combinators, which Anthropic and OpenAI refuse."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._done: dict[str, _FlatObject] = {}

    def flatten(self, schema: Schema) -> _FlatObject:
        skipped = ("$ref", *_COMBINATORS, *_NOT_AT_THE_TOP)
        keywords = {key: value for key, value in schema.items() if key not in skipped}
        conditions = {key: value for key, value in schema.items() if key in _NOT_AT_THE_TOP}
        own = _FlatObject(
            keywords,
            schema.get("properties", {}),
            schema.get("required", []),
            _as_notes(conditions),
        )
        parts = [own, *map(self.flatten, schema.get("allOf", ()))]
        if "$ref" in schema:
            parts.append(self._referred(schema["$ref"].removeprefix("#/$defs/")))
        for key, how_many in (("anyOf", "at least one"), ("oneOf", "exactly one")):
            forms = map(self.flatten, schema.get(key, ()))
            if objects := [form for form in forms if _may_be_object(form.keywords)]:
                parts.append(_either(objects, how_many))
        merged = _FlatObject(
            {key: it for part in (*parts, own) for key, it in part.keywords.items()},
            _merged_properties(parts, "allOf"),
            list(dict.fromkeys(name for part in parts for name in part.required)),
            list(dict.fromkeys(note for part in parts for note in part.notes)),
        )
        for key in ("then", "else"):  # their arguments are on offer, and the note says when
            for name, it in self.flatten(schema[key]).properties.items() if key in schema else ():
                merged.properties.setdefault(name, it)
        for name in merged.required:
            merged.properties.setdefault(name, {})
        return merged

    def _referred(self, name: str) -> _FlatObject:
        if name not in self._done:
            self._done[name] = _FlatObject()  # what a reference back to it adds
            self._done[name] = self.flatten(self._definitions[name])
        return self._done[name]


def _either(forms: list[_FlatObject], how_many: str) -> _FlatObject:
    """Offer the arguments of all forms, and require those that every form requires."""
    if len(forms) == 1:
        return forms[0]
    outlines = " or ".join(map(_outline, forms))
    return _FlatObject(
        properties=_merged_properties(forms, "anyOf"),
        required=[name for name in forms[0].required if all(name in f.required for f in forms)],
        notes=[f"The arguments must fit {how_many} of these forms: {outlines}."],
    )


def _outline(form: _FlatObject) -> str:
    """Describe a form in few words, such as `(kind="file", path, optional mode)`."""
    words = []
    for name, it in form.properties.items():
        values = [it["const"]] if "const" in it else it.get("enum", [])
        fixed = f"={json.dumps(values[0], ensure_ascii=False)}" if len(values) == 1 else ""
        words.append(f"{'' if name in form.required else 'optional '}{name}{fixed}")
    return f"({', '.join(words) or 'no arguments'})"


def _merged_properties(parts: list[_FlatObject], combinator: str) -> dict[str, Schema]:
    variants: dict[str, dict[str, Schema]] = {}
    for part in parts:
        for name, it in part.properties.items():
            variants.setdefault(name, {})[json.dumps(it, sort_keys=True)] = it
    merged = {}
    for name, found in variants.items():
        distinct = [it for it in found.values() if it] or [{}]
        merged[name] = distinct[0] if len(distinct) == 1 else {combinator: distinct}
    return merged


def _as_notes(keywords: Schema) -> list[str]:
    text = json.dumps(keywords, ensure_ascii=False, separators=(",", ":"))
    return [f"This JSON Schema must also hold: {text}"] if keywords else []


def _with_note(schema: Schema, note: str) -> Schema:
    return schema | {"description": f"{schema.get('description', '')}\n{note}".strip()}


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", [])
    return [given] if isinstance(given, str) else given


def _may_be_object(schema: Schema) -> bool:
    return "type" not in schema or "object" in _types(schema)


def _names(value: object) -> list[str] | None:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list):
        return None
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))
