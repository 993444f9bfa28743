"""How many spans the trace keeps, which bounds what it costs a very fast loader."""

_INTERVAL = 0.01  # seconds a span, on average
_BURST = 100  # spans


class RateLimit:
    """Keep a span that ends at `due` or later. So one that outlasts the interval is always kept."""

    def __init__(self, sharers: int = 1) -> None:
        self._interval = _INTERVAL * sharers
        self.due = 0.0  # on the clock of time.monotonic()

    def count(self, now: float) -> None:
        self.due = max(self.due, now - _BURST * self._interval) + self._interval
