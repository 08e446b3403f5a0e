"""Laps can nest, as when two agents send back and forth and never return."""

from __future__ import annotations

from itertools import islice

from stallwatch.tracking.repeats.fingerprints import fingerprint, unique
from stallwatch.tracking.repeats.loops import Kind, Loop, Shape
from stallwatch.tracking.repeats.places import place_of
from stallwatch.tracking.repeats.scopes import Tracked, add_repeat, may_repeat, of

MAX_NESTED_PERIOD, NESTED_LAPS = 8, 7


def note_descent(step: Tracked) -> None:
    line = list(islice(step.lineage(), NESTED_LAPS * MAX_NESTED_PERIOD))
    names = [(each.name, each.agent) for each in line]
    for period in range(1, min(len(line) // NESTED_LAPS, MAX_NESTED_PERIOD) + 1):
        length = period * NESTED_LAPS
        if names[period:length] == names[: length - period]:
            given = [_given_at_start(each) for each in line[:length]]
            if given[period:] == given[:-period]:
                return _note_nested_lap(line[:length], period)


def _given_at_start(step: Tracked) -> int:
    own = of(step)
    own.given = own.given or (step.input is not None and fingerprint(step.input)) or unique()
    return own.given + own.key


def _note_nested_lap(line: list[Tracked], period: int) -> None:
    step, first = line[0], line[-1]
    if (loop := of(line[1]).nested) is None:
        loop = Loop(first, Shape.NESTED, first.started, step.started)
        loop.members = {(each.agent, each.name): place_of(step) for each in line[period - 1 :: -1]}
        loop.count = NESTED_LAPS
        if not may_repeat(step):
            loop.due_at = NESTED_LAPS
    of(step).nested = loop
    add_repeat(loop, Kind.ALLOWED, step.started)
