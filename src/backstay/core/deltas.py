"""Numbered versions, each compressed against an earlier one. This is part of the store's format.

A version's parent is its number, counted from 0, with the lowest set bit cleared. So reading one of
n versions takes at most log2(n) + 1 steps, and a change is stored about log2(n) / 2 times.
"""

from collections.abc import Iterable

from backstay.core.codec import zstd

_Option = zstd.CompressionParameter
_SHORTEST_PREFIX = 8
_LONG_BYTES = 500_000  # past this, zstd's usual search forgets the start of the prefix
_WINDOW_LOG_MAX = 30


def parent(version: int) -> int | None:
    return None if version == 1 else ((version - 1) & (version - 2)) + 1


def ancestry(version: int | None) -> list[int]:
    """The versions that are needed to read this one, oldest first. Version 0 or None needs none."""
    return [*ancestry(parent(version)), version] if version else []


def encode(data: bytes, earlier: bytes) -> bytes:
    options: dict[int, int] = {_Option.checksum_flag: 1}
    if (size := len(data) + len(earlier)) > _LONG_BYTES:
        options[_Option.window_log] = min(size.bit_length(), _WINDOW_LOG_MAX)
        options[_Option.enable_long_distance_matching] = 1
    return zstd.compress(data, options=options, zstd_dict=_prefix(earlier))


def decode(deltas: Iterable[bytes], data: bytes = b"") -> bytes:
    """Rebuild a version by applying its ancestry's deltas, in order, to `data`."""
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _WINDOW_LOG_MAX}
    for delta in deltas:
        data = zstd.decompress(delta, zstd_dict=_prefix(data), options=options)
    return data


def size(delta: bytes) -> int:
    """The size of the content that a delta decodes to."""
    return zstd.get_frame_info(delta).decompressed_size or 0


def _prefix(earlier: bytes) -> "tuple[zstd.ZstdDict, int] | None":
    if len(earlier) < _SHORTEST_PREFIX:
        return None
    return zstd.ZstdDict(earlier, is_raw=True).as_prefix
