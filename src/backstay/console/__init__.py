"""The console: pages and a JSON API over a store. It needs the extra `console`."""

try:
    from backstay.console.access import Caller
    from backstay.console.app import create_app, router
except ModuleNotFoundError as error:
    raise ImportError("The console needs its extra: pip install 'backstay[console]'") from error

__all__ = ["Caller", "create_app", "router"]
