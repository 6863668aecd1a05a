"""The API server's clock. Every time in a lock is written and read by it, so no two machines' clocks are compared."""

from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime

from changeover.objects import now


class ServerClock:
    """This machine's clock, corrected by as little as it takes to agree with the Date header of each reply."""

    def __init__(self) -> None:
        self._correction = timedelta(0)

    def now(self) -> datetime:
        return now() + self._correction

    def adjust(self, date_header: str, seconds_since_request: float) -> None:
        # The header is rounded down to the second, and was written at some moment since the request was sent.
        earliest = parsedate_to_datetime(date_header)
        latest = earliest + timedelta(seconds=1 + seconds_since_request)
        estimate = self.now()
        self._correction += min(max(estimate, earliest), latest) - estimate
