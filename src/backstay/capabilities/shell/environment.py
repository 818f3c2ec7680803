"""The variables that commands get: settings, and never secrets."""

import os
import re

from backstay.core import secret_names
from backstay.core.credentials import find_tokens, looks_random

# The settings of common tools. Any other variable is passed only if its value is plainly harmless.
_SETTING = re.compile(
    r"""
      \w*(?:PATH|HOME|ROOT|PREFIX|_DIR|_PROXY|FLAGS|_OPTS|_OPTIONS|_INDEX_URL|_REGISTRY|_CA_BUNDLE)
    | \w*_(?:ENV|MODE|LEVEL|LOG|REGION|PROFILE|VERSION|SETTINGS_MODULE)
    | (?:LC|XDG|PYTHON|PYTEST|PYENV|PIP|UV|POETRY|CONDA|NODE|NPM_CONFIG|NVM|YARN|CARGO|RUST|RUSTUP
        |CGO|CMAKE|SSL_CERT|GIT_AUTHOR|GIT_COMMITTER|GIT_SSL|CUDA|OMP)_\w+
    | PYTHON\w+ | GO(?:BIN|OS|ARCH|PROXY|PRIVATE|CACHE|MODCACHE|TOOLCHAIN|SUMDB|NOSUMDB)
    | LANG | LANGUAGE | TZ | USER | LOGNAME | SHELL | CI | CC | CXX | AR | EMAIL
    """,
    re.VERBOSE | re.IGNORECASE,
)
_HARMLESS_VALUE = re.compile(r"true|false|yes|no|on|off|\d{1,5}", re.IGNORECASE)
# These would change how the shell reads a line, point git elsewhere, or name our own state.
_WITHHELD = re.compile(
    r"BASH\w*|ENV|CDPATH|SHELLOPTS|SHLVL|PWD|OLDPWD|_|COLUMNS|LINES|XDG_RUNTIME_DIR|BACKSTAY_\w+"
    r"|PG[A-Z]+|TMPDIR|GIT_(?:DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|PREFIX|CONFIG_COUNT)|\w*ASKPASS"
    r"|PYTEST_CURRENT_TEST|PYTEST_XDIST_\w+"
)
_ALWAYS = ("PATH", "HOME", "SSH_AUTH_SOCK")
_CREDENTIALS = re.compile(r"://[^/\s]*@|://\S*\?|(?i:pass(?:word|wd)?|token|secret|key)=")
_UNATTENDED = {
    **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL"), "false"),
    "GIT_EDITOR": "true",  # a merge or a rebase keeps the message that it has
    "GIT_OPTIONAL_LOCKS": "0",  # or `git status` would lock and rewrite the person's index
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    "PYTHONUNBUFFERED": "1",  # or a job's log would stay empty
    "TERM": "dumb",
}


def inherited() -> dict[str, str]:
    """This process's settings, and those that keep programs from waiting for a person."""
    return {name: it for name, it in os.environ.items() if _is_passed(name, it)} | _UNATTENDED


def may_be_secret(name: str, value: str) -> bool:
    if secret_names.needs(name) and not _HARMLESS_VALUE.fullmatch(value):
        return not os.path.isdir(value)
    is_random = value[:1] != "/" and any(map(looks_random, re.findall(r"\w+", value)))
    return bool(is_random or _CREDENTIALS.search(value) or next(find_tokens(value), None))


def _is_passed(name: str, value: str) -> bool:
    if name in _ALWAYS or _WITHHELD.fullmatch(name):
        return name in _ALWAYS
    if _HARMLESS_VALUE.fullmatch(value):
        return not (secret_names.needs(name) or "PIN" in name.upper().split("_"))
    is_path = os.path.isabs(value) and os.path.exists(value)
    return bool(is_path or _SETTING.fullmatch(name)) and not may_be_secret(name, value)
