"""The record of the tools that have finished inside a step. `effects` and `keeping` write it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from stallwatch.cpython.safe_points import Block
from stallwatch.tracking.repeats.fingerprints import fingerprint
from stallwatch.tracking.steps import Step


@dataclass(eq=False, slots=True)
class Kept:
    """A copy of a tool's call and its result."""

    tool: weakref.ref[object]  # one that each attempt makes anew may hold that attempt's state
    call: object
    result: object
    size: int
    blocks: set[Block] | None = field(default_factory=set)  # around the call; None if unknown


class Finished:
    had_effects = False  # a tool inside has finished, and we have no copy of its result
    has_effects = False  # and a retry of this step would repeat that tool
    kept_for_parent = False  # by its framework
    kept_size = 0
    no_retry = False
    returned: tuple[object] | None = None  # of a tool: its result, until its step closes
    replayed = False  # of a tool: it has got a kept result

    def __init__(self) -> None:
        self.kept: list[Kept] = []  # the calls that have finished in this attempt
        self.owed: list[Kept] = []  # those of earlier attempts that this one has yet to make
        self.calls: set[int] = set()  # of a run: `call_of` each tool that has finished

    def take_kept(self) -> list[Kept]:
        taken = self.kept + self.owed
        self.kept, self.owed, self.kept_size = [], [], 0
        return taken


def call_of(tool: Step) -> int:
    """Equal for two tool calls that may be the same. What can't be compared counts as equal."""
    given = tool.input
    if (whole := fingerprint(given)) is None and type(given) in (tuple, dict):
        parts: Any = given.values() if type(given) is dict else given
        whole = hash(tuple(map(fingerprint, parts)))
    return hash((tool.name, whole))
