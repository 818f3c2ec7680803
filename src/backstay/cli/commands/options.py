"""Arguments and options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from backstay.cli.exits import UsageError
from backstay.cli.inputs import user_name
from backstay.store import SqlStore, locations

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class _Number(click.Option):
    """An integer option whose help omits its range, which is only a sanity check."""

    def get_help_extra(self, ctx: click.Context) -> Any:
        extra = super().get_help_extra(ctx)
        extra.pop("range", None)
        return extra


def number(name: str, least: int, most: int, default: int | None, help: str) -> Decorator:
    kind = click.IntRange(least, most)
    return click.option(
        name, cls=_Number, type=kind, metavar="N", default=default, show_default=True, help=help
    )


def _existing(ctx: click.Context, option: click.Parameter, location: str | None) -> str | None:
    """Refuse a location that has no store, so that a typo neither looks empty nor makes one."""
    if ctx.resilient_parsing:
        return location
    if isinstance(found := locations.parse(location), Path):
        if location and not found.exists():
            raise UsageError(f"There is no store at {location}.")
    elif (opened := SqlStore(location)).is_foreign():
        raise UsageError(f"There is no store in {opened.name}, only another program's tables.")
    return location


def _opened(ctx: click.Context, option: click.Parameter, location: str | None) -> SqlStore | None:
    return None if ctx.resilient_parsing else SqlStore(_existing(ctx, option, location))


_STORE = "A SQLite file or a postgresql:// URL. By default $BACKSTAY_STORE, or your own store."
store = click.option("--store", metavar="FILE|URL", callback=_opened, help=_STORE)
store_location = click.option("--store", metavar="FILE|URL", callback=_existing, help=_STORE)
store_or_new = click.option("--store", metavar="FILE|URL", help=_STORE)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
store_and_json = together(store, as_json)
run_id = click.argument("run_id", metavar="ID")
optional_run_id = click.argument("run_id", metavar="[ID]", required=False)
actor = click.option(
    "--actor",
    metavar="NAME",
    default=user_name,
    help="Whose name goes on it. By default $BACKSTAY_ACTOR, or your user name.",
)
workspace = click.argument("name", metavar="WORKSPACE")
tenant = click.option("--tenant", metavar="NAME", default="default", help="The tenant to act in.")
types = click.option(
    "--type", "types", multiple=True, metavar="MODULE:CLASS", help="A document type. Repeatable."
)
deps = click.option("--deps", metavar="MODULE:NAME", help="A function that makes a run's deps.")
notify = click.option(
    "--notify", metavar="URL", multiple=True, help="Tell this URL when a run waits or ends."
)
read_only = click.option("--read-only", is_flag=True, help="Allow no changes.")
