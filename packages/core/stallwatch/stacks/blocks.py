"""What the stack readers return."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

from stallwatch.cpython.frames import is_users, module_of
from stallwatch.model.durations import spoken

# Whatever can be waited for: a thread (by its ident), an asyncio task, or a future of either kind.
Actor = Hashable

_HTTP_PACKAGES = ("httpx", "httpcore", "urllib3", "http.client", "aiohttp", "botocore", "requests")


@dataclass(slots=True)
class Block:
    """What an actor waits for."""

    kind: str = "unknown"  # an incident's `blocked_on`
    what: str = ""
    timeout: object = ...  # seconds, True for some, None for none, or ... if it isn't known
    subject: Any = None  # the lock, queue, event or future
    on: Sequence[Actor] = ()  # who can end the wait
    any: bool = False  # one of them is enough
    # They work for the waiter, or for others too, or hold what it wants, or hold up its loop.
    relation: Literal["works", "shared", "holds", "freezes"] = "works"
    wake: Callable[[], object] | None = None  # frees a thread that has an interrupt pending

    @property
    def timed(self) -> bool:
        return self.timeout is not None and self.timeout is not ...

    def describe(self) -> str:
        if self.timeout is None:
            return f"{self.what}, and no timeout is set"
        if type(self.timeout) is int or type(self.timeout) is float:
            return f"{self.what}, with a timeout of {spoken(self.timeout)}"
        return f"{self.what}, with a timeout" if self.timed else self.what


@dataclass(slots=True)
class Sighting:
    """One actor at one moment."""

    actor: Actor
    frames: list[FrameType] = field(default_factory=list)  # outermost first
    block: Block = field(default_factory=Block)
    thread: int | None = None  # set if the frames are running on a thread, rather than suspended
    spot: object = None  # equal in two sightings only if it hasn't moved


def library_tail(frames: list[FrameType]) -> list[FrameType]:
    """The frames inside the innermost call that the user's code made, outermost first."""
    start = len(frames)
    while start and not is_users(frames[start - 1]):
        start -= 1
    return frames[start:]


def in_http(tail: list[FrameType]) -> bool:
    return any(module_of(frame).startswith(_HTTP_PACKAGES) for frame in tail)
