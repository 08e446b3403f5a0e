"""What a store does. It holds bytes; `records` says what they mean.

Each process owns a table of records and a lease on it. Only the owner writes them, and each write
that changes a record makes a new version, so a reader asks only for what it has not seen. All
ages are by the store's own clock, and everything expires. Beside that lies the history of step
names, which any process may write.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

FORMAT = 1
LEASE = 10.0  # a process with an open run that is silent for so long is lost
KEEP = 3600  # how long the records of a silent process, and a claim, are kept
KEEP_EMPTY = 30  # the same for a process that has no records
KEEP_MAIL = 60
MAX_MAIL = 1000  # in one box; past it the oldest is dropped
VERSIONS = 40  # a reader that is further behind gets the whole table


class StoreError(Exception):
    """The store can't be used just now. The message holds no password."""


class Change(NamedTuple):
    body: bytes | None  # None deletes the record
    group: str | None = None  # the id of a shared run. Others in the group get news of the change.


@dataclass
class Batch:
    process: str
    card: bytes
    version: int  # one more than before if it is `whole` or has changes, and else the same
    whole: bool = False  # the changes replace the table
    changes: Mapping[str, Change] = field(default_factory=dict)
    progress: Mapping[str, float] = field(default_factory=dict)  # group -> so many seconds ago
    keep: int = KEEP

    @property
    def base(self) -> int:
        return self.version - bool(self.whole or self.changes)


class Receipt(NamedTuple):
    accepted: bool  # False if the store lacks the version before: send the table whole
    news: list[str]  # groups in which there is something new to read
    mail: list[bytes]


class Lease(NamedTuple):
    age: float
    version: int
    card: bytes


class Delta(NamedTuple):
    version: int
    whole: bool
    records: dict[str, bytes | None]


class Progress(NamedTuple):
    stamp: float  # only to tell one from another
    age: float


class Group(NamedTuple):
    progress: Progress | None  # the latest, by any of its processes
    records: list[tuple[str, str, bytes]]  # process, key, body


class Store(Protocol):
    """Every method raises `StoreError`, within a few seconds, if the store is down."""

    name: str  # for messages

    def write(self, batch: Batch) -> Receipt:
        """Renew a lease and apply its changes, all at once."""

    def leases(self, only: Collection[str] | None = None) -> dict[str, Lease]:
        """Of all processes, or of these."""

    def read(self, since: Mapping[str, int]) -> dict[str, Delta]:
        """What each process has changed after a version. 0 asks for everything."""

    def groups(self, ids: Collection[str]) -> dict[str, Group]:
        """The records of these shared runs, from all processes."""

    def post(self, box: str, body: bytes) -> None:
        """Leave mail. A process gets what is in the box of its own id with its next write."""

    def collect(self, box: str) -> list[bytes]:
        """Take the mail out of a box."""

    def claim(self, keys: Collection[str], owner: str) -> set[str]:
        """Take those of the keys that nobody has. Returns all of them that `owner` now has."""

    def history(self, names: Collection[str] | None = None) -> dict[str, bytes]:
        """What has been learned of all step names, or of these."""

    def set_history(self, bodies: Mapping[str, bytes | None], keep: int) -> None:
        """Replace, or with None delete, what has been learned of these names."""

    def again(self) -> Store:
        """The same store, on a connection of its own."""

    def close(self) -> None:
        """Let go of the connection. The next call makes a new one."""
