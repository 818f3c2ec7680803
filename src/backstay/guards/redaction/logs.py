"""Masking what anything logs during a run."""

import logging
import traceback
from typing import Any

from backstay.core.masking import NOTHING, Masker, combined
from backstay.runtime.run import activated, active_run


def install_log_masking() -> None:
    # A filter would have to be on every logger or handler, also on those that are made later.
    if not isinstance(factory := logging.getLogRecordFactory(), _Factory):
        logging.setLogRecordFactory(_Factory(factory))


class _Factory:
    """A log record factory that masks with the maskers of the active runs."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __call__(self, *args: Any, **options: Any) -> logging.LogRecord:
        record: logging.LogRecord = self._wrapped(*args, **options)
        around = run.with_enclosing() if (run := active_run()) else ()
        if (masker := combined(*(each.masker for each in around))) is not NOTHING:
            with activated(None):  # masking may log
                _mask(record, masker)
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
