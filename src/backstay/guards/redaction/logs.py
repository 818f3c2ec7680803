"""Masking what anything logs during a run."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from backstay.core.masking import NOTHING, Masker, combined

_in_force: ContextVar[Masker] = ContextVar("backstay_log_masker", default=NOTHING)


@contextmanager
def masking_logs(masker: Masker) -> Iterator[None]:
    # A filter would have to be on every logger or handler, also on those that are made later.
    if not isinstance(factory := logging.getLogRecordFactory(), _Factory):
        logging.setLogRecordFactory(_Factory(factory))
    token = _in_force.set(combined(_in_force.get(), masker))
    try:
        yield
    finally:
        _in_force.reset(token)


class _Factory:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __call__(self, *args: Any, **options: Any) -> logging.LogRecord:
        record: logging.LogRecord = self._wrapped(*args, **options)
        if (masker := _in_force.get()) is not NOTHING:
            token = _in_force.set(NOTHING)  # masking may log
            try:
                _mask(record, masker)
            finally:
                _in_force.reset(token)
        return record


def _mask(record: logging.LogRecord, masker: Masker) -> None:
    try:
        message = record.getMessage()
    except (TypeError, ValueError, KeyError):  # logging would print the arguments that do not fit
        message = f"{record.msg} {record.args}"
    if (safe := masker.mask(message)) != message:
        record.msg, record.args = safe, ()
    if record.exc_info and record.exc_info[1] is not None:
        record.exc_text = trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if masker.mask(trace) == trace:
            record.exc_text = None
        else:
            record.exc_info = None
    if record.exc_text:
        record.exc_text = masker.mask(record.exc_text)
