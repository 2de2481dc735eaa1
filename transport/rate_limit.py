"""For what a peer can cause again and again, such as a line in the log."""

import logging
import time

_MOST_KEYS = 64
_WARNING_PERIOD_S = 60.0


class RateLimit:
    """Allows each key once in a period, and only so many keys, since a peer may choose them."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._allowed_at: dict[str, float] = {}

    def allows(self, key: str) -> bool:
        now = time.monotonic()
        self._allowed_at = {old: at for old, at in self._allowed_at.items() if now - at < self._period_s}
        if key in self._allowed_at or len(self._allowed_at) >= _MOST_KEYS:
            return False
        self._allowed_at[key] = now
        return True


class Warnings:
    """Logs each line at most once a minute."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._limit = RateLimit(_WARNING_PERIOD_S)

    def warn(self, line: str, detail: object = "") -> None:
        """The detail may differ each time. Either may hold a peer's text, so both are escaped and cut."""
        if self._limit.allows(line):
            text = (f"{line}: {detail}" if detail else line)[:500]
            self._log.warning("%s", text if text.isprintable() else repr(text)[1:-1])
