"""Which errors fail a task at once, because a retry would end in the same way."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowFailException, AirflowNotFoundException
from jinja2 import TemplateError

_MISTAKES = (ValueError, TypeError, ImportError, FileNotFoundError, TemplateError)


def without_retries(error: BaseException) -> AirflowFailException:
    from backstay.runtime import model_errors  # loads pydantic-ai, which parsing a Dag must not

    return AirflowFailException(model_errors.describe(error))


@contextmanager
def configuring(*other_mistakes: type[Exception]) -> Iterator[None]:
    """Fail the task without retries for a mistake in what the block reads or builds."""
    mistakes = _MISTAKES + other_mistakes
    try:
        yield
    except mistakes as error:
        raise without_retries(error) from error
    except AirflowNotFoundException as error:
        # Airflow also says that a connection is not defined while a secrets backend is down.
        settings = ("secrets", "backend"), ("workers", "secrets_backend")
        if any(conf.get(*setting, fallback=None) for setting in settings):
            raise
        raise without_retries(error) from error
