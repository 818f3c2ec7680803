"""Where the `backstay.toml` files are. They say what an agent may do, so it cannot change them."""

import errno
import os
from pathlib import Path

from platformdirs import user_config_path, user_data_path

from backstay.workspace import repositories

NAME = "backstay.toml"


def of_user() -> Path:
    return user_config_path("backstay") / NAME


def of_project(folder: str | Path) -> list[Path]:
    """The files from the top of the repository down to this folder."""
    files = (each / NAME for each in repositories.folders_down_to(Path(folder)))
    return [file for file in files if os.path.lexists(file) and file != of_user()]


def trust_folder() -> Path:
    """Where it is noted which projects' files the user trusts."""
    return user_data_path("backstay") / "trusted"


def protected(root: str | Path) -> list[Path]:
    """What an agent that works in `root` must leave alone, with links followed."""
    own = [of_user().parent, of_user(), trust_folder(), *of_project(root)]
    return list(dict.fromkeys(Path(os.path.realpath(path)) for path in own))


def check(root: str, path: str) -> None:
    """Refuse to write, move or remove one of them, or a folder that holds one."""
    file = Path(path.casefold())
    for each in protected(root):
        own = Path(str(each).casefold())
        if file.is_relative_to(own) or (own.is_relative_to(file) and each.exists()):
            break
    else:
        if file.name != NAME:
            return
    raise PermissionError(errno.EACCES, "Only a person may change Backstay's settings", path)
