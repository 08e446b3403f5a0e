"""What is sent to a person's phone or chat, and what a channel that carries it looks like."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from stallwatch.model.names import plain

# Tried in turn until the text fits: the lowest rank of line to keep, and the width of a line.
_CUTS = ((2, 4000), (2, 200), (1, 200), (0, 200), (0, 100), (0, 60), (0, 40), (0, 24))


@dataclass(frozen=True)
class Push:
    title: str
    lines: Sequence[str]
    priority: int  # from 0 to 10
    topic: str  # the same for an alert, its updates and its recovery
    recovery: bool = False  # an all-clear, which closes the page
    other_topics: Sequence[str] = ()  # further alerts that this recovery closes

    def text(self, limit: int, size: Callable[[str], int] = len, *, titled: bool = False) -> str:
        """The lines, after the title if `titled`. Who is stuck, on what and where is cut last."""
        ranked = list(zip(_ranks(self.lines), self.lines, strict=True))
        if titled or not ranked:
            ranked.insert(0, (0, self.title))
        for lowest, width in _CUTS:
            text = "\n".join(shortened(line, width) for rank, line in ranked if rank <= lowest)
            if size(text) <= limit:
                return text
        while len(text) > 1 and size(text) > limit:
            text = plain(text, len(text) - 1)
        return text


def shortened(line: str, width: int) -> str:
    """Cut in the middle, since a path ends in its step and a place in its line number."""
    return line if len(line) <= width else f"{line[: (width - 1) // 2]}…{line[-(width // 2) :]}"


def _ranks(lines: Sequence[str]) -> list[int]:
    """0 for the first culprit (a heading and its indented lines), 2 for the others, else 1."""
    ranks, culprits = [], 0
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        indented = line.startswith(" ")
        heading = not indented and following.startswith(" ")
        culprits += heading
        ranks.append((0 if culprits == 1 else 2) if heading or indented else 1)
    return ranks if culprits else [0] * len(lines)


class Undelivered(Exception):
    """A channel could not send. The message is safe to log: it holds no URL and no token."""

    def __init__(self, reason: str, *, passing: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.passing, self.retry_after = passing, retry_after

    @classmethod
    def by_status(cls, status: int, retry_after: float = 0.0) -> Undelivered:
        hint = {401: "the token", 403: "the token", 404: "the URL"}.get(status)
        hint = "the URL, which redirects" if 300 <= status < 400 else hint
        reason = f"the server answered {status}" + (f"; check {hint}" if hint else "")
        return cls(reason, passing=status >= 500 or status in (408, 429), retry_after=retry_after)


class Channel(Protocol):
    name: str  # holds no secret

    def send(self, push: Push) -> None:
        """One attempt, with timeouts. Raises `Undelivered`."""
