"""A range of UTC days, which is how the ledger counts time."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time

from backstay.core.rejections import InvalidInput


@dataclass(frozen=True)
class Days:
    """From `first` to `last`, both included."""

    first: date
    last: date

    @classmethod
    def between(cls, since: date | None, until: date | None) -> "Days":
        """An end that is None is open."""
        if since and until and since > until:
            raise InvalidInput(f"The range ends on {until}, before it begins on {since}.")
        return cls(since or date.min, until or date.max)

    @property
    def seconds(self) -> tuple[float, float]:
        """When the first day begins and the last one ends, in Unix seconds."""
        start, end = (datetime.combine(d, time(), UTC).timestamp() for d in (self.first, self.last))
        return start, end + 86_400


EVERY_DAY = Days.between(None, None)
