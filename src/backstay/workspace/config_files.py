"""Where the `backstay.toml` files are. They say what an agent may do, so it cannot change them."""

import errno
import os
from collections.abc import Iterable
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
    """The folder that records which projects' files the user trusts."""
    return user_data_path("backstay") / "trusted"


def check(root: str, paths: Iterable[str]) -> None:
    """Refuse changes to a `backstay.toml`, to what one links to, and to the record of trust.

    Args:
        root: The folder that is being worked in.
        paths: Absolute, with the links in their folders resolved.
    """
    own = [of_user().parent, of_user(), trust_folder(), *of_project(root)]
    prefixes = tuple(f"{os.path.realpath(each)}/".casefold() for each in own)
    for path in paths:
        folded = f"{path}/".casefold()  # as the file system may
        if folded.startswith(prefixes) or folded.endswith(f"/{NAME}/"):
            raise PermissionError(
                errno.EACCES, "Only a person may change Backstay's settings", path
            )
