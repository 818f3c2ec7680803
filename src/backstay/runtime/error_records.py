"""Exceptions as JSON data. They are not pickled, since opening a store must not run code."""

import sys
from contextlib import suppress
from functools import reduce
from typing import Any

from backstay.runtime.fingerprints import jsonable


def error_record(error: BaseException) -> dict[str, Any]:
    """What replay needs to raise an equivalent of this error."""
    public = {name: value for name, value in vars(error).items() if not name.startswith("_")}
    return {
        "types": [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__],
        "args": jsonable(error.args),
        "attributes": jsonable(public),
        "message": str(error),
    }


def rebuilt_error(record: dict[str, Any]) -> Exception:
    """An error of the nearest type that this process has loaded, with the same message."""
    for module, name in record["types"]:
        for args in (record["args"], [record["message"]]):
            with suppress(Exception):
                kind: Any = reduce(getattr, name.split("."), sys.modules[module])
                if issubclass(kind, Exception):
                    error: Exception = kind.__new__(kind)
                    error.args = tuple(args)
                    vars(error).update(record["attributes"])
                    if str(error) == record["message"]:
                        return error
    return Exception(record["message"])
