"""Notices a stream that says the same thing over and over. It keeps only the stream's tail."""

from __future__ import annotations

from stallwatch.model.lazy import Pattern

TAIL = 6000  # so the longest passage that is noticed has 2,000 characters
CHECK_EVERY = 64  # characters; up to eight times as many in a long text that doesn't repeat
PROBE = 24
MIN_SPAN = 200  # a short phrase has to fill this much: "very very very" is fine
SHORT_LINE = 30

# Tables, code, JSON, YAML and lists repeat themselves for good reasons.
_NOT_PROSE = Pattern(r"""[|{}\[\]<>=;\t]|\S,\S|["']\s*[,:]\s*["'\d]|\n(?:  |[-*] |\w+: )|\w\(""")
_LETTER = Pattern(r"[^\W\d_]")


class Passages:
    __slots__ = ("_fenced", "_repeated", "_tail", "check_at", "fresh", "is_prose")

    def __init__(self) -> None:
        self.fresh = ""  # the owner adds to it, and calls `check` from `check_at` characters on
        self.check_at = CHECK_EVERY
        self.is_prose = False
        self._tail = ""
        self._fenced = False
        self._repeated = 0  # characters since the repetition was first seen

    def check(self) -> int:
        """How many times the text has gone round, or 0."""
        fresh = self.fresh
        whole = fresh.rstrip("`") or fresh  # the rest of a code fence may be still to come
        self.fresh = fresh[len(whole) :]
        self._fenced ^= whole.count("```") % 2 == 1
        self._tail = tail = (self._tail + whole[-TAIL:])[-TAIL:]
        if not (period := _period(tail)):
            self._repeated, self.check_at = 0, max(CHECK_EVERY, len(tail) // 12)
            return 0
        self.check_at = CHECK_EVERY
        lap = tail[-period:]
        self.is_prose = not (
            self._fenced
            or len(_LETTER.findall(lap)) * 2 < period
            or lap.count("\n") * SHORT_LINE > period
            or _NOT_PROSE.search(lap * 2)
        )
        self._repeated += len(whole) if self._repeated else CHECK_EVERY
        return 3 + 3 * self._repeated // max(3 * period, MIN_SPAN)


def _period(tail: str) -> int:
    """The length of a passage that ends the text three times over, or 0."""
    probe, end = tail[-PROBE:], len(tail) - 1
    for _ in range(4):  # the probe may occur more than once in a lap
        found = tail.rfind(probe, 0, end)
        if found < 0:
            break
        period = len(tail) - PROBE - found
        span = max(3 * period, MIN_SPAN)
        if len(tail) >= span and tail[period - span :] == tail[-span:-period]:
            return period
        end = found + PROBE - 1
    return 0
