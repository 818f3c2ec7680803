"""Reading a `backstay.toml`, and keeping track of which ones the user trusts."""

import difflib
import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from backstay.cli.exits import UsageError
from backstay.cli.inputs import read_text
from backstay.core import limits
from backstay.core.text import with_newlines
from backstay.workspace import config_files, disk

Settings = dict[str, Any]
"""Values by the names of their options, such as `allow-all`."""

_ONE_RUN = ("after", "dir", "file", "id", "json", "no-config", "no-project-config")
_REFUSED = {
    **{key: f"belongs to one run. Give it as --{key}" for key in _ONE_RUN},
    "store": "cannot be set here, as every command and program needs it. Set BACKSTAY_STORE",
}
_PATHS = ("FILE", "FOLDER", "DIR")  # the metavars of options that take one
_COMMON_MISTAKES = {
    r"\A\s*```": "Take out the ``` lines around it.",
    "[\u2018\u2019\u201c\u201d]": 'It has curly quotes. Use straight ones: "',
    "\xa0": "It has a no-break space where a space belongs.",
}
_EXAMPLE = 'A line is written as: verify = "pytest -q"'


@dataclass(frozen=True)
class ConfigFile:
    """A `backstay.toml` whose keys and types have been checked."""

    path: Path
    text: str
    settings: Settings
    named: list[str]
    """The files that it names. They can hold commands and code, so trust covers them too."""

    @property
    def is_trusted(self) -> bool:
        return was_trusted(self.path) and _trust_file(self.path).read_bytes() == self._fingerprint()

    def trust(self) -> None:
        try:
            config_files.trust_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            disk.replace(str(_trust_file(self.path)), self._fingerprint())
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error

    def _fingerprint(self) -> bytes:
        digests = [hashlib.sha256(self.text.encode(errors="surrogatepass"))]
        for name in filter(os.path.isfile, self.named):
            digests.append(hashlib.sha256(read_text(Path(name)).encode(errors="surrogatepass")))
        return " ".join(each.hexdigest() for each in digests).encode()


def was_trusted(path: Path) -> bool:
    """Whether the user has trusted some text at this path. It may have changed since."""
    return os.path.isfile(_trust_file(path))


def revoke(path: Path) -> None:
    _trust_file(path).unlink(missing_ok=True)


def _trust_file(path: Path) -> Path:
    return config_files.trust_folder() / hashlib.sha256(os.fsencode(path)).hexdigest()


def read(path: Path, options: Mapping[str, click.Option]) -> ConfigFile:
    """Read a file whose keys are these options. Its paths are relative to its own folder."""
    if not os.path.isfile(path):  # reading a pipe would wait for ever
        raise UsageError(f"{path} is not a file.")
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise UsageError(f"{path} is over the limit of {limits.CONFIG_BYTES:,} bytes.")
    text = with_newlines(read_text(path))
    try:
        fields = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hints = (hint for pattern, hint in _COMMON_MISTAKES.items() if re.search(pattern, text))
        raise UsageError(f"{path} is not valid TOML: {error}. {next(hints, _EXAMPLE)}") from error
    settings: Settings = {}
    named: list[str] = []
    for written, value in fields.items():
        key = written.replace("_", "-")
        if problem := _problem(key, value, options) or "is given twice" * (key in settings):
            raise UsageError(f"{path}: {written!a} {problem}.")
        option = options[key]
        values = [it if type(it) is bool else str(it) for it in _each(value)]
        if option.metavar in _PATHS or (key == "agent" and ".py:" in value):
            values = [os.path.join(path.parent, os.path.expanduser(str(it))) for it in values]
            named += [str(it).rpartition(":")[0] if key == "agent" else str(it) for it in values]
        settings[key] = values if option.multiple else values[0]
    return ConfigFile(path, text, settings, named)


def _each(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _problem(key: str, value: object, options: Mapping[str, click.Option]) -> str:
    """What is wrong with a key or the type of its value, if anything."""
    if key in _REFUSED:
        return _REFUSED[key]
    if key not in options:
        if isinstance(value, dict):
            return "is a table, and this file has none. Put the options at its top"
        close = difflib.get_close_matches(key.lower(), options.keys() - _REFUSED.keys(), 1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        return f"is not an option. {hint}The keys are the options of `backstay run`"
    option = options[key]
    if option.is_flag:
        return "is true or false, without quotes" * (not isinstance(value, bool))
    if any("\0" in it for it in _each(value) if isinstance(it, str)):
        return "holds a NUL character"
    if option.multiple:
        return 'is a list of texts, such as ["a", "b"]' * any(
            not isinstance(it, str) for it in _each(value)
        )
    if option.metavar in ("N", "USD", "TIME"):
        return "is one number, or text in quotes" * (type(value) not in (str, int, float))
    return "is one text, in quotes" * (not isinstance(value, str))
