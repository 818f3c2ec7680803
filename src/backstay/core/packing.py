"""How values are stored: compressed JSON. This is part of the store's format."""

import hashlib
import json
import sys
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A step is too small to compress well alone, so compression starts from what steps have in common.
# Stored data cannot be read without these exact bytes.
_COMMON = zstd.ZstdDict(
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
    b'"history_digest":null,"failed_attempts":null,"state":"complete"}}',
    is_raw=True,
)


def compress(data: bytes, like: bytes = b"") -> bytes:
    """What `data` shares with `like` takes almost no room, and `like` is needed to read it."""
    return zstd.compress(data, zstd_dict=_start_from(like))


def decompress(data: bytes, like: bytes = b"") -> bytes:
    return zstd.decompress(data, zstd_dict=_start_from(like))


def pack(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return compress(text.encode(errors="surrogatepass"))


def unpack(data: bytes) -> Any:
    return json.loads(decompress(data))


def digest(value: object) -> str:
    """A short, stable name for bytes or a JSON value, whatever the order of its keys."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _start_from(like: bytes) -> Any:
    return zstd.ZstdDict(like, is_raw=True).as_prefix if like else _COMMON
