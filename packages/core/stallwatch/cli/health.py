"""`stallwatch health`."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from contextlib import closing

import click
import psutil

from stallwatch.cli.stores import store_option
from stallwatch.model.durations import spoken
from stallwatch.model.errors import SettingError
from stallwatch.model.names import plain
from stallwatch.store.base import LEASE, Lease, StoreError
from stallwatch.store.records import Card, Reader, storable
from stallwatch.store.urls import open_store

START_TIME_ERROR = 2.0  # the system gives a process's start only roughly


@click.command("health")
@store_option
@click.option("--pid", type=int, help="Only this process. Default: all on this host.")
def command(store: str, pid: int | None) -> None:
    """A liveness probe: exit with 1 if a watched process on this host needs a restart.

    That is when its watchdog is stuck, its event loop is blocked, a recovery has failed, or
    abandoned threads pile up. A stalled run, or a store that is down, is no reason.
    """
    try:
        with closing(open_store(store)) as shared:
            leases = shared.leases()
    except (SettingError, StoreError) as error:  # a restart would mend neither
        click.echo(f"unknown: {error}")
        return
    reader, host = Reader(), storable(socket.gethostname())
    cards = [(reader.read(lease.card, Card), lease) for lease in leases.values()]
    here = [
        (card, lease)
        for card, lease in cards
        if card and card.host == host and pid in (None, card.pid) and _is_running(card, lease)
    ]
    problems = [f"{card.title}: {each}" for card, lease in here for each in _problems(card, lease)]
    for problem in problems:
        click.echo(f"unhealthy: {plain(problem, 1000)}")
    if problems:
        raise SystemExit(1)
    count = len({card.pid for card, _ in here})
    click.echo(f"healthy: {count} busy process{'es' * (count != 1)} here, in {shared.name}")


def _is_running(card: Card, lease: Lease) -> bool:
    """A restarted container gives the old pid to a new process, which is younger than the lease."""
    try:
        process = psutil.Process(card.pid)
        older = process.create_time() < time.time() - lease.age + START_TIME_ERROR
        return older and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OverflowError, ValueError):
        return False


def _problems(card: Card, lease: Lease) -> Iterator[str]:
    yield from card.problems
    if card.has_runs and lease.age >= LEASE:
        yield f"it has a run open and has not reported for {spoken(lease.age)}, so it is frozen"
