"""Asks the processes of a run for a diagnosis, or to stop it."""

from __future__ import annotations

import os
import time
from typing import Literal, NamedTuple

from stallwatch.model.names import plain
from stallwatch.store.cache import Process, StoreCache
from stallwatch.store.records import Reply, Request, encode, storable

POLL = 0.1
MAX_LISTED = 10


class NoSuchRun(LookupError):
    """No open run goes by this id or name, or more than one does."""


class Answer(NamedTuple):
    process: Process
    reply: Reply | None  # None if it stayed silent


def find(cached: StoreCache, wanted: str) -> tuple[str, list[Process]]:
    """A run's id and its processes, from that id, or from a name or one of its `ids` that only
    one open run has."""
    cached.refresh()
    parts = [part for parts in cached.runs.values() for part in parts.values()]
    spellings = {storable(wanted), storable(wanted.strip())}
    found = [part for part in parts if part.record.id in spellings]
    if not found:
        found = [part for part in parts if part.record.goes_by(wanted)]
        # Runs of lost processes linger, and must not make a live run's name ambiguous.
        found = [p for p in found if not cached.processes[p.source.id].lapsed] or found
    ids = sorted({part.record.id for part in found})
    if not ids:
        raise NoSuchRun(
            f'no open run in {cached.store.name} has the id or name "{plain(wanted)}"; '
            "`stallwatch top` lists them"
        )
    if len(ids) > 1:
        listed = ", ".join(map(plain, ids[:MAX_LISTED])) + ", …" * (len(ids) > MAX_LISTED)
        raise NoSuchRun(f'{len(ids)} open runs go by "{plain(wanted)}"; give an id: {listed}')
    owners = dict.fromkeys(part.source.id for part in parts if part.record.id == ids[0])
    return ids[0], [cached.processes[id] for id in owners]


def ask(
    cached: StoreCache,
    action: Literal["dump", "cancel"],
    run_id: str,
    processes: list[Process],
    timeout: float,
) -> list[Answer]:
    """A process whose lease has lapsed is asked too, but not waited for."""
    store, box = cached.store, f"reply-{os.urandom(8).hex()}"
    for process in processes:
        store.post(process.id, encode(Request(action, run_id, box)))
    deadline = time.monotonic() + timeout
    replies: dict[str, Reply] = {}
    awaited = {process.id for process in processes if not process.lapsed}
    while awaited - replies.keys() and time.monotonic() < deadline:
        time.sleep(POLL)
        for body in store.collect(box):
            if reply := cached.reader.read(body, Reply):
                replies[reply.process] = reply
    return [Answer(process, replies.get(process.id)) for process in processes]


def outlasting(
    cached: StoreCache, run_id: str, processes: list[Process], deadline: float
) -> list[Process]:
    """Wait for a run to close, and list the processes in which it hasn't by the deadline.

    A later run of the same id is another run.
    """
    parts = [(p, key) for p in processes for key, record in p.runs.items() if record.id == run_id]
    while parts:
        cached.refresh()
        parts = [(process, key) for process, key in parts if key in process.runs]
        if not parts or time.monotonic() >= deadline:
            break
        time.sleep(POLL)
    return list({process.id: process for process, _ in parts}.values())
