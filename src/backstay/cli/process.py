"""Settings for the whole process, which only the command's entry points may make."""

import atexit
import gc
import os


def set_up() -> None:
    # The model is the only thing that we contact.
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    # Collecting pydantic-ai and a provider's client at exit takes a second, and gains nothing.
    atexit.register(gc.freeze)


def collect_at_exit() -> None:
    """Exit as Python does, since a person's own code may leave a file for that to flush."""
    atexit.unregister(gc.freeze)
