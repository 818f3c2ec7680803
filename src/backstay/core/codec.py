"""How values are stored: compressed JSON. This is part of the store's format."""

import hashlib
import json
import sys
from dataclasses import fields
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_origin

from backstay.core.errors import StoreError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

T = TypeVar("T")

# A step is too small to compress well alone, so compression starts from what steps have in common.
# Stored data cannot be read without these exact bytes.
_COMMON = (
    b'{"name":"","id":"toolu_","value":{"result":"","kind":"tool_return"}}'
    b'{"overflows":0,"inputs":{},"value":'
    b'{"parts":[{"content":"","id":null,"provider_name":null,"provider_details":null,'
    b'"part_kind":"text"},{"tool_name":"","args":{"file_path":"","old_string":"","new_string":""},'
    b'"tool_call_id":"toolu_","tool_kind":null,"ui_visibility":null,"id":null,"provider_name":null,'
    b'"provider_details":null,"part_kind":"tool-call"}],"usage":{"input_tokens":0,'
    b'"cache_write_tokens":0,"cache_write_1h_tokens":0,"cache_read_tokens":0,"output_tokens":0,'
    b'"output_reasoning_tokens":0,"input_audio_tokens":0,"cache_audio_read_tokens":0,'
    b'"output_audio_tokens":0,"audio_seconds":0.0,"details":{},"cost":null},"model_name":"",'
    b'"model_id":null,"timestamp":"","request_timestamp":null,"duration":null,"kind":"response",'
    b'"provider_name":null,"provider_url":null,"pricing_provider":null,"canonical_system":null,'
    b'"provider_details":null,"provider_response_id":null,"finish_reason":"tool_call",'
    b'"run_id":null,"conversation_id":null,"metadata":null,"workspace_ref":null,'
    b'"history_digest":null,"failed_attempts":null,"state":"complete"}}'
)
# Without a checksum, a flipped bit could pass for other data.
_CHECKED: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}

ZstdError = zstd.ZstdError


class Damaged(StoreError):
    """A stored value cannot be read."""

    def __init__(self, what: str = "A row", *, reason: object = "") -> None:
        super().__init__(what)
        self.reason = str(reason)

    def __str__(self) -> str:
        advice = "Restore the store from a backup, or leave that run and use a new id."
        return f"{self.args[0]} in the store is damaged ({self.reason}). {advice}"


def compress(data: bytes, like: bytes = b"") -> bytes:
    """Compress against `like`: what the two share takes almost no room. Reading needs `like`."""
    return zstd.compress(data, options=_CHECKED, zstd_dict=_start_from(like))


def decompress(data: bytes, like: bytes = b"") -> bytes:
    try:
        return zstd.decompress(data, zstd_dict=_start_from(like))
    except (ZstdError, TypeError) as error:
        raise Damaged(reason=error) from error


def pack(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return compress(text.encode(errors="surrogatepass"))


def unpack(data: bytes) -> Any:
    return parse(decompress(data))


def parse(text: str | bytes) -> Any:
    """Parse stored JSON, or raise `Damaged`."""
    try:
        return json.loads(text)
    except (ValueError, TypeError) as error:
        raise Damaged(reason=error) from error


def well_typed(row: T) -> T:
    """Return a row's dataclass, or raise `Damaged` if a field is mistyped, as SQLite allows."""
    cls: type = type(row)
    for name, kind in _types(cls):
        if not isinstance(value := getattr(row, name), kind):
            raise Damaged(reason=f"its {name} is of type {type(value).__name__}")
    return row


@cache
def _types(cls: Any) -> list[tuple[str, Any]]:
    """The annotations that `isinstance` can check."""
    kinds = ((field.name, field.type) for field in fields(cls))
    plain = ((n, k if isinstance(k, UnionType) else get_origin(k) or k) for n, k in kinds)
    return [(name, kind) for name, kind in plain if isinstance(kind, type | UnionType)]


def digest(value: object) -> str:
    """A short, stable hash of bytes or of a JSON value, whatever the order of its keys."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _start_from(like: bytes) -> Any:
    return zstd.ZstdDict(like, is_raw=True).as_prefix if like else dictionary()


@cache
def dictionary() -> Any:
    return zstd.ZstdDict(_COMMON, is_raw=True)
