"""Notices a stream that says the same thing over and over. It keeps only the stream's tail."""

from __future__ import annotations

import re

TAIL = 6000  # so the longest passage that is noticed has 2,000 characters
CHECK_EVERY = 32
PROBE = 24
MIN_SPAN = 200  # a short phrase has to fill this much: "very very very" is fine

# Tables and code repeat themselves for good reasons.
_NOT_PROSE = re.compile(r"[|{}\[\]<>=;\t]|\S,\S|\n  |\w\(")
_LETTER = re.compile(r"[^\W\d_]")


class Echo:
    __slots__ = ("_fenced", "_fresh", "_repeated", "_tail")

    def __init__(self) -> None:
        self._tail = self._fresh = ""
        self._fenced = False
        self._repeated = 0  # characters since the repetition was first seen

    def feed(self, text: str) -> int:
        """Take more text. Returns 0, or now and then how many laps the text has gone round."""
        self._fresh = fresh = self._fresh + text
        if len(fresh) < CHECK_EVERY or fresh.endswith("`"):
            return 0
        self._fresh = ""
        self._fenced ^= fresh.count("```") % 2 == 1
        self._tail = tail = (self._tail + fresh)[-TAIL:]
        span = 0 if self._fenced else _repeating_span(tail)
        self._repeated = self._repeated + len(fresh) if span else 0
        return 3 + 3 * self._repeated // span if span else 0


def _repeating_span(tail: str) -> int:
    """The length of three laps at the end of the text, or 0."""
    probe, end = tail[-PROBE:], len(tail) - 1
    for _ in range(4):  # the probe may occur more than once in a lap
        found = tail.rfind(probe, 0, end)
        if found < 0:
            break
        period = len(tail) - PROBE - found
        span = max(3 * period, MIN_SPAN)
        if len(tail) >= span and tail[period - span :] == tail[-span:-period]:
            lap = tail[-period:]
            prose = len(_LETTER.findall(lap)) * 2 >= period and not _NOT_PROSE.search(lap * 2)
            return span if prose else 0
        end = found + PROBE - 1
    return 0
