"""`Sandbox`, and the choice of how to enforce it on this machine."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from backstay.capabilities.shell import bubblewrap, layout
from backstay.capabilities.shell.confinement import Confinement
from backstay.core.errors import InvalidConfig

Level = Literal["bubblewrap", "landlock", "none"]
Paths = Sequence[str | os.PathLike[str]]

_INSTALL = "Install bubblewrap, as with `apt install bubblewrap`, and let it make user namespaces."


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """What the commands of a `LocalBackend` may reach, unless a person approves one.

    They write only in the folder, a temporary folder and the usual caches. They cannot read
    credentials or the store, change git's hooks or config, or reach the network.

    Args:
        network: Let them reach the network, and this machine's own ports.
        writable: Other folders or files that they may read and write.
        read_only: Paths in those folders that they may not change.
        required: Refuse to start where that cannot be enforced, rather than warn.
    """

    network: bool = False
    writable: Paths = ()
    read_only: Paths = ()
    required: bool = False

    def __post_init__(self) -> None:
        for name in ("network", "required"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} is True or False, not {flag!r}.")
        for name in ("writable", "read_only"):
            if isinstance(paths := getattr(self, name), str | os.PathLike):
                raise TypeError(f"{name} is a list of paths, such as [{os.fspath(paths)!r}].")
            absolute = (os.path.abspath(os.path.expanduser(path)) for path in paths)
            object.__setattr__(self, name, tuple(absolute))
        if missing := [path for path in self.writable if not os.path.exists(path)]:
            raise InvalidConfig(f"{missing[0]} cannot be made writable, as it does not exist.")

    def writable_from(self, root: str) -> list[str]:
        """The writable paths. Links are followed, unless a command may have made them."""
        paths = list(map(str, self.writable))
        made = [path for path in paths if layout.is_within(os.path.dirname(path), [root, *paths])]
        return [path if path in made else os.path.realpath(path) for path in paths]


def level_for(root: str) -> Level:
    if sys.platform != "linux":
        return "none"
    if bubblewrap.obstacle(bubblewrap.find(root)) is None:
        return "bubblewrap"
    from backstay.capabilities.shell import landlock

    return "none" if landlock.obstacle() else "landlock"


def confinement(level: Level, root: str, rules: layout.Layout) -> Confinement:
    if level == "bubblewrap":
        return bubblewrap.Bubblewrap(rules, bubblewrap.find(root) or "bwrap")
    from backstay.capabilities.shell.landlock import Landlock

    return Landlock(rules)


def shortfall(sandbox: Sandbox, root: str) -> str | None:
    """Say what this machine cannot enforce and how to fix it; or raise, if that is required."""
    level, said = level_for(root), None
    if sys.platform != "linux":
        said = "Commands cannot be confined here: that needs Linux, with bubblewrap or Landlock."
    elif level != "bubblewrap":
        from backstay.capabilities.shell import landlock

        own = [root, *sandbox.writable_from(root)]
        inside = (path for path in layout.hidden_paths(own) if layout.is_within(path, own))
        if level == "none":
            said = (
                "Commands cannot be confined here, neither by bubblewrap, as "
                f"{bubblewrap.obstacle(bubblewrap.find(root))}, nor by Landlock, as "
                f"{landlock.obstacle()}. {_INSTALL}"
            )
        elif exposed := min(filter(os.path.exists, inside), default=None):
            said = (
                f"Commands can read and change {exposed}, as Landlock cannot hide what lies in a "
                f"writable folder. Keep it outside. Or else: {_INSTALL}"
            )
    if said and sandbox.required:
        raise InvalidConfig(said)
    return said
