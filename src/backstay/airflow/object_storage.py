"""`ObjectStorageToolset`: the files under one prefix of an object store, as tools."""

import bz2
import gzip
import json
import lzma
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import import_module
from typing import Annotated, Any
from urllib.parse import unquote

from airflow.sdk import BaseHook, ObjectStoragePath
from airflow.sdk.io.stat import stat_result
from pydantic import Field
from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from backstay.airflow.toolsets import ConnectionToolset
from backstay.capabilities.builtin_tools import IDEMPOTENT, READ_ONLY
from backstay.capabilities.files.reading import Positive
from backstay.core import limits
from backstay.core.masking import without_filler
from backstay.core.paging import fitting, page
from backstay.core.text import text_in, well_formed
from backstay.core.tool_names import tool_name
from backstay.runtime.run import Run
from backstay.toolsets import options

_UNREADABLE = (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError)
# fsspec would also open a zip file, and give its first member as if that were all of it.
_CODECS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_TEMPLATED_FOLDER = re.compile(r"(?<=/)\{\{[^{}]*\}\}(?=/|$)")


class ObjectStorageToolset(ConnectionToolset):
    """Lets an agent list and read the files under a prefix, through `ObjectStoragePath`.

    Its tools are `list_files`, `get_file_info` and `read_file`, which gives Parquet as lines of
    JSON. `write_file` replaces a file only if the model asks to.

    Args:
        path: The prefix, such as `s3://reports/finance/`. It may be a template.
        conn_id: The store's connection. It may be a template.
        allow_writes: Also offer `write_file`.
        max_files: The most names in one page of a listing.
        max_read_bytes: The largest file that is read, once it is decompressed.
        max_output_bytes: The most bytes in one page of a file or a listing.
        tool_prefix: With "reports", `read_file` becomes `reports_read_file`.
        max_retries: How many failures in a row end the run. By default, loop detection decides.
    """

    def __init__(
        self,
        path: str | ObjectStoragePath,
        *,
        conn_id: str | None = None,
        allow_writes: bool = False,
        max_files: int = limits.LISTED_PATHS,
        max_read_bytes: int = limits.OBJECT_BYTES,
        max_output_bytes: int = limits.PAGE_BYTES,
        tool_prefix: str = "",
        max_retries: int | None = None,
        id: str | None = None,
    ) -> None:
        super().__init__(id)
        options.require_bool(allow_writes=allow_writes)
        options.require_positive(
            max_files=max_files, max_read_bytes=max_read_bytes, max_output_bytes=max_output_bytes
        )
        options.retries(max_retries)
        self.path, self.conn_id = path, conn_id
        self._sizes = int(max_files), int(max_read_bytes), int(max_output_bytes)
        self._writes, self._prefix, self._max_retries = allow_writes, tool_prefix, max_retries

    def connect(self, render: Any) -> AbstractToolset[Any]:
        path = render(self.path)
        _check_folders(str(self.path), render)
        root = ObjectStoragePath(path, conn_id=self.conn_id and str(render(self.conn_id)))
        if not (root.protocol and root.path) and not root.path.startswith("/"):
            raise ValueError(f"path is a URL such as s3://bucket/prefix/, not {path!r}.")
        if root.conn_id:  # without it, a store's hook would fall back on the worker's credentials
            BaseHook.get_connection(root.conn_id)
        files = _Files(root.fs, root.path.rstrip("/"), *self._sizes, self._max_retries)
        toolset = FunctionToolset[Any](id=self.id, max_retries=options.retries(self._max_retries))
        tools: list[Callable[..., str]] = [files.list_files, files.get_file_info, files.read_file]
        for tool in tools:
            name = tool_name(self._prefix, tool.__name__)
            toolset.add_function(tool, name=name, annotations=READ_ONLY)
        if self._writes:
            name = tool_name(self._prefix, "write_file")
            toolset.add_function(
                files.write_file, name=name, annotations=IDEMPOTENT, sequential=True
            )
        return toolset


def _check_folders(template: str, render: Any) -> None:
    """Refuse a value that would widen the prefix, as an empty one does in `s3://b/{{ user }}/`."""
    for part in () if "{%" in template else _TEMPLATED_FOLDER.findall(template):
        name = "" if (value := render(part)) is None else str(value)
        if not name.strip("/. ") or ".." in name.split("/"):
            raise ValueError(f"In path, {part} gives {name!r}, which is not a folder's name.")


@dataclass
class _Files:
    """The tools, on an fsspec file system. Their docstrings are for the model."""

    fs: Any
    root: str
    max_files: int
    max_read_bytes: int
    max_output_bytes: int
    max_retries: int | None

    def list_files(self, path: str = "", offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """List a folder of the object storage, with each file's size in bytes.

        Args:
            path: Relative to the top folder. Leave it out for that.
            offset: How many names to skip.
        """
        with self._at(path) as folder:
            names = sorted(
                well_formed(posixpath.basename(entry["name"].rstrip("/")))
                + ("/" if entry["type"] == "directory" else f"\t{entry['size']}")
                for entry in self.fs.ls(folder, detail=True)
                if self._is_inside(entry["name"])
                and (entry["name"].rstrip("/") != folder or entry["size"])  # a folder's own marker
            )
        shown = fitting(names[offset:], self.max_files, self.max_output_bytes)
        if (end := offset + len(shown)) < len(names):
            shown.append(f"[{len(names) - end:,} more. Continue with offset={end}.]")
        return "\n".join(shown) or "There is nothing here."

    def get_file_info(self, path: str) -> str:
        """Get the size of a file in the object storage, and when it was last changed."""
        with self._at(path) as file:
            info = stat_result(self.fs.info(file))
        changed = datetime.fromtimestamp(info.st_mtime, UTC).isoformat() if info.st_mtime else None
        return json.dumps({"type": info["type"], "bytes": info.st_size, "modified": changed})

    def read_file(
        self,
        ctx: RunContext[Any],
        path: str,
        offset: Positive = 1,
        limit: Positive = limits.PAGE_LINES,
        column: Positive = 1,
    ) -> str:
        """Read a text file, compressed or not, or a Parquet file from the object storage.

        Args:
            path: Relative to the top folder.
            offset: First line, from 1.
            limit: Most lines to return.
            column: First character of the first line, for very long lines.
        """
        with self._at(path) as file:
            # Masked first, as the end of a page could cut a secret in two.
            masked = Run.of(ctx).masker.mask_in_lines(self._text(file))
            text = page(masked, offset, limit, column, self.max_output_bytes).text
        return without_filler(text) or "[The file is empty.]"

    def write_file(self, path: str, content: str, overwrite: bool = False) -> str:
        """Write a text file to the object storage.

        Args:
            path: Relative to the top folder.
            overwrite: Replace the file if there is one.
        """
        with self._at(path) as file:
            data = content.encode()
            if file == self.root or path.endswith("/") or self.fs.isdir(file):
                raise ValueError("It is a folder.")
            if (suffix := _suffix(file)) in (*_CODECS, ".zip", ".parquet"):
                raise ValueError(f"Only plain text is written, so the name cannot end in {suffix}.")
            if not overwrite and self.fs.exists(file):
                # A call that was cut off finds its own work when it is made again.
                if self.fs.size(file) != len(data) or self.fs.cat_file(file) != data:
                    raise ValueError("It exists, and was left as it is. To replace it, overwrite.")
            if self._is_local:  # on a store this could make a bucket
                self.fs.makedirs(posixpath.dirname(file), exist_ok=True)
            self.fs.pipe_file(file, data)
        return f"Wrote {len(data):,} bytes."

    def _text(self, file: str) -> str:
        if self.fs.info(file)["type"] == "directory":
            raise ValueError("It is a folder. List it.")
        if _suffix(file) == ".parquet":
            return self._rows(file)
        codec = _CODECS.get(_suffix(file))
        with self.fs.open(file, "rb") as stream:
            data = (codec.open(stream) if codec else stream).read(self.max_read_bytes + 1)
        if len(data) > self.max_read_bytes:
            raise ValueError(f"It has more than the {self.max_read_bytes:,} bytes that are read.")
        if (text := text_in(data)) is None:
            raise ValueError("It is a binary file, which cannot be shown.")
        return text

    def _rows(self, file: str) -> str:
        """A Parquet file as lines of JSON: a head, and as many rows as may be read."""
        try:
            parquet = import_module("pyarrow.parquet")
        except ImportError:
            raise ValueError("Parquet needs pyarrow, which this worker lacks.") from None
        with self.fs.open(file, "rb") as stream:
            table = parquet.ParquetFile(stream, buffer_size=self.max_output_bytes)
            columns = {field.name: str(field.type) for field in table.schema_arrow}
            lines = [json.dumps({"rows": table.metadata.num_rows, "columns": columns})]
            room = self.max_read_bytes
            for row in (row for rows in table.iter_batches(256) for row in rows.to_pylist()):
                line = json.dumps(row, default=str, ensure_ascii=False)
                if (room := room - len(line)) < 0:
                    return "\n".join([*lines, "[The other rows are past what can be read.]"])
                lines.append(line)
        return "\n".join(lines)

    @contextmanager
    def _at(self, path: str) -> Iterator[str]:
        """Give the full name of a path that the model sent, and tell it of what goes wrong."""
        try:
            full = "/".join([self.root, *(it for it in path.split("/") if it not in ("", "."))])
            # Some stores decode a name, or take a backslash for a slash.
            climbs = ".." in re.split(r"[/\\]", unquote(path))
            if climbs or "://" in path or not self._is_inside(full):
                raise ValueError("It is outside the storage. Give a path from its top folder.")
            self.fs.invalidate_cache()  # others write there too
            yield full or "/"
        except (ConnectionError, TimeoutError):
            raise
        except _UNREADABLE as error:
            reason = "It does not exist." if isinstance(error, FileNotFoundError) else error
            said = well_formed(f"{path or '/'}: {reason}")[: limits.TOOL_ERROR_CHARS]
            raise options.failure(said, self.max_retries) from error

    @property
    def _is_local(self) -> bool:
        return bool(getattr(self.fs, "local_file", False))

    def _is_inside(self, full: str) -> bool:
        """Whether it is under the root once links are followed. Only a disk has links."""
        if not self._is_local:
            return True
        root = os.path.realpath(self.root or "/")
        return os.path.commonpath([root, os.path.realpath(full or "/")]) == root


def _suffix(file: str) -> str:
    return posixpath.splitext(file)[1].lower()
