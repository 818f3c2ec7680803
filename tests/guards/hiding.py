"""What the tests of `Redact` hide."""

from backstay.guards import Redact
from tests.support.leaks import (
    SECRET,
)

MAIL = "carol.danvers@example.org"


CONFIG = f"host = db\npassword = {SECRET}\nport = 1\n"


HIDDEN = Redact([SECRET]).mask(SECRET)


def guard(**options):
    return [Redact([SECRET], pii=True, **options)]


URL = "url = postgres://app:Xk29dj@db/app\n"
