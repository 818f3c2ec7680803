"""Taking a command's options from `backstay.toml` files, and `backstay trust`.

The keys are whatever options `run` has. A project's file needs trust for each of them, unless
`_widens` knows that the value can only restrict a run. So a new option needs no code here.

A file that needs trust and lacks it refuses the run: going on without its check or its model would
report the wrong work as done.
"""

import json
import os
import re
import shlex
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from backstay.cli import config
from backstay.cli.config import ConfigFile, Settings
from backstay.cli.exits import UsageError
from backstay.cli.launches import Launch
from backstay.cli.terminal.output import complain, say
from backstay.core.durations import parse_duration
from backstay.core.money import parse_usd
from backstay.workspace import config_files

_RESTRICTIONS = ("deny", "no-ask", "review")
_CAPS: dict[str, Callable[[Any, str], Any]] = {"budget": parse_usd, "timeout": parse_duration}
_MAY_HAVE_CAPS = ("agent", "spec", "detach")
# A key gives way to these, if a later file or the command line sets them.
_OVERRIDDEN_BY = {
    "agent": ["spec"],
    "spec": ["agent"],
    "sandbox": ["no-sandbox", "review"],
    "no-sandbox": ["sandbox"],
    **{key: ["review"] for key in ("allow", "allow-all", "verify")},
}
_OF_THE_MODEL = ("model", "price", "context-window")


def from_config(function: Callable[..., None]) -> Callable[..., None]:
    """Fill in the options that were not typed. It decorates a command that has `--dir`."""

    @click.option("--no-config", is_flag=True, help="Read no backstay.toml.")
    @click.option("--no-project-config", is_flag=True, help="Read only your own backstay.toml.")
    @wraps(function)
    def command(*, no_config: bool, no_project_config: bool, **given: Any) -> None:
        ctx, files = click.get_current_context(), []
        if not (no_config or given.get("go_on") or given["after"]):  # it keeps the options it had
            paths = list(filter(os.path.lexists, [config_files.of_user()]))
            paths += [] if no_project_config else _project_files(given["folder"])
            files = [config.read(path, _options_of_run(ctx)) for path in paths]
        try:
            function(**given | _values(ctx, files, given))
        except UsageError as error:
            for key in dict.fromkeys(re.findall(r"--([a-z-]+)", str(error))):
                for file in (file for file in files if key in file.settings):
                    error.add_note(f"{key} is set in {file.path}.")
            raise

    return command


def keeping_caps(values: dict[str, Any], known: Launch) -> dict[str, Any]:
    """The values for an existing run. A file cannot change its caps, or those of its agent."""
    typed, has_agent = click.get_current_context().params, known.agent or known.spec
    kept = (cap for cap in _CAPS if cap in values and (getattr(known, cap) or has_agent))
    return values | {cap: typed[cap] for cap in kept}


@click.command()
@click.argument("folder", type=click.Path(exists=True, resolve_path=True), default=".")
@click.option("--revoke", is_flag=True, help="Trust it no longer.")
@click.pass_context
def trust(ctx: click.Context, folder: str, revoke: bool) -> None:
    """Trust a project's backstay.toml, as it is now. Read it first."""
    folder = folder if os.path.isdir(folder) else os.path.dirname(folder)
    paths = config_files.of_project(folder)
    if revoke:
        for path in {*paths, Path(folder, config_files.NAME)}:
            config.revoke(path)
        say(f"No {config_files.NAME} is trusted in {folder}.")
        return
    if not paths:
        raise UsageError(f"There is no {config_files.NAME} in {folder}.")
    for file in [config.read(path, _options_of_run(ctx)) for path in paths]:
        file.trust()
        say(f"Trusted {file.path}, until it changes:{_listed(file.settings)}")


def _project_files(folder: str) -> list[Path]:
    own = Path(folder, config_files.NAME)
    if config.was_trusted(own) and not os.path.lexists(own):
        complain(f"{own} is gone. If that is meant: {_trust_command(own)} --revoke")
    return config_files.of_project(folder)


def _values(ctx: click.Context, files: list[ConfigFile], given: dict[str, Any]) -> dict[str, Any]:
    """Merge the files with the command line, and return the values by parameter name."""
    options = _options_of(ctx.command)
    typed = {
        key: given[option.name]
        for key, option in options.items()
        if option.name in given
        and ctx.get_parameter_source(option.name) is not ParameterSource.DEFAULT
    }
    decided = {key for key in typed if not options[key].multiple}
    settings: Settings = {}
    for file in files:
        own = {key: value for key, value in file.settings.items() if key in options}
        if file.path != config_files.of_user() and not file.is_trusted:
            _refuse_widening(file, {k: own[k] for k in own if k not in decided}, settings | typed)
        settings = _not_overridden(own, settings)
        settings |= {
            key: [*settings.get(key, ()), *value] if options[key].multiple else value
            for key, value in own.items()
        }
    settings = _not_overridden({"model": os.environ.get("BACKSTAY_MODEL")} | typed, settings)
    values = {}
    for key, value in settings.items():
        if key in decided:
            continue
        try:
            value = options[key].process_value(ctx, value)
        except click.BadParameter as error:
            raise UsageError(f"--{key}: {error.message}") from error
        values[str(options[key].name)] = (*value, *typed[key]) if key in typed else value
    return values


def _not_overridden(later: Settings, settings: Settings) -> Settings:
    """The settings that still hold beside later ones."""
    dropped = {key for key in settings if any(map(later.get, _OVERRIDDEN_BY.get(key, ())))}
    if "verify" in dropped:
        complain("A reviewed run has no commands, so its check is left out.")
    if model := settings.get("model"):
        if later.get("model") not in (None, "", model):
            dropped.update(_OF_THE_MODEL)
        elif not later.get("model") and (later.get("agent") or later.get("spec")):
            dropped.update(_OF_THE_MODEL)
            os.environ["BACKSTAY_MODEL"] = model  # for an agent that has none of its own
    return {key: value for key, value in settings.items() if key not in dropped}


def _refuse_widening(file: ConfigFile, own: Settings, others: Settings) -> None:
    has_changed = config.was_trusted(file.path)
    why = "has changed since you trusted it" if has_changed else "is not trusted"
    why = "or a file that it names " * bool(has_changed and file.named) + why
    if wider := {key: value for key, value in own.items() if _widens(key, value, others)}:
        raise UsageError(
            f"{file.path} {why}, and would widen what a run may do:{_listed(wider)}\n"
            f"Read it, and if you agree: {_trust_command(file.path)}\n"
            "To run without it, add --no-project-config"
        )
    if has_changed:
        complain(f"{file.path} {why}. If that is meant: {_trust_command(file.path)}")


def _widens(key: str, value: Any, others: Settings) -> bool:
    """Whether a run could do more with this value than with the other settings alone."""
    if key == "verbose" or value in (others.get(key, False), []):
        return False
    if parse := _CAPS.get(key):
        try:
            cap = parse(value, f"--{key}")
            if key in others:
                return bool(cap > parse(others[key], f"--{key}"))
        except ValueError as error:
            raise UsageError(str(error)) from error
        return any(map(others.get, _MAY_HAVE_CAPS))  # it would take the place of theirs
    return not (key in _RESTRICTIONS and value)


def _options_of_run(ctx: click.Context) -> dict[str, click.Option]:
    app: Any = ctx.find_root().command
    return _options_of(app.commands["run"])


def _options_of(command: click.Command) -> dict[str, click.Option]:
    options = (param for param in command.params if isinstance(param, click.Option))
    return {name[2:]: each for each in options for name in each.opts if name.startswith("--")}


def _listed(settings: Settings) -> str:
    return "".join(f"\n  {key} = {json.dumps(value)}" for key, value in settings.items())


def _trust_command(path: Path) -> str:
    return shlex.join(["backstay", "trust", str(path.parent)])
