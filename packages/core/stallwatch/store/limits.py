"""Shares the history behind `silent_after="auto"` among processes, and keeps it when they end.

A process reads a name's history, adds what it has seen since, and writes it back. If two do that at
the same instant, one's addition is lost, which at worst costs one early warning.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Annotated

from msgspec import Meta, Struct

from stallwatch.store.base import Store
from stallwatch.store.records import Reader, encode, storable
from stallwatch.tracking.usual import MAX_NAMES, Batch, History, Usual, merged

SEND_EVERY = 10.0
READ_EVERY = 60.0
KEEP = 30 * 24 * 3600  # a name that no step has had for so long is forgotten


class UsualRecord(Struct):
    batches: list[tuple[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=0)]]]
    at: float  # Unix time of the last addition
    fits_budget: bool = True


def stored(store: Store, names: Collection[str] | None = None) -> dict[str, Usual]:
    """What the store has of these names. Reading them all also clears out the old and the rare."""
    reader, bodies, oldest = Reader(), store.history(names), time.time() - KEEP
    records = {name: reader.read(body, UsualRecord) for name, body in bodies.items()}
    found = {
        name: Usual(map(Batch._make, record.batches), record.fits_budget)
        for name, record in records.items()
        if record is not None and record.at > oldest
    }
    if len(found) > MAX_NAMES:
        busiest = sorted(found, key=lambda name: -found[name].whole.steps)[: MAX_NAMES // 2]
        found = {name: found[name] for name in busiest}
    if names is None and len(found) < len(bodies):
        store.set_history(dict.fromkeys(bodies.keys() - found.keys()), KEEP)
    return found


class SharedHistory:
    def __init__(self, store: Store, history: History) -> None:
        self._store, self._history = store, history
        self._sent = self._read = -float("inf")

    def exchange(self, *, leaving: bool = False) -> None:
        now = time.monotonic()
        if leaving or now >= self._sent + SEND_EVERY:
            self._sent = now
            self._send()
        if not leaving and now >= self._read + READ_EVERY:
            own = {storable(name): name for name in list(self._history)}
            for name, usual in stored(self._store).items():
                self._history[own.get(name, name)].shared = usual.shared
            self._read = now

    def _send(self) -> None:
        changed = {storable(n): usual for n, usual in list(self._history.items()) if usual.seal()}
        if not changed:
            return
        known = stored(self._store, changed)
        whole, bodies = {}, {}
        for name, usual in changed.items():
            before = known.get(name, Usual())
            whole[name] = merged([*before.shared, *usual.own])
            fits_budget = before.fits_budget and usual.fits_budget
            bodies[name] = encode(UsualRecord(list(whole[name]), time.time(), fits_budget))
        self._store.set_history(bodies, KEEP)
        for name, usual in changed.items():
            usual.shared, usual.own = whole[name], []
