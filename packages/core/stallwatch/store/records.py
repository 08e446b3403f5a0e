"""What is stored, as JSON: names, counts and times, never content.

Times are on the clock of the process that wrote them. Its `Card.clock` and the age of its lease
turn them into ages, so the clocks of two hosts are never compared.
"""

from __future__ import annotations

from functools import cache
from hashlib import sha256
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from stallwatch.model.guard import warn_once
from stallwatch.model.ids import matches
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.store.base import FORMAT

T = TypeVar("T")


class Card(Struct, kw_only=True):
    """A process, as of its last write."""

    host: str
    pid: int
    program: str
    clock: float
    beat: int  # counts its writes
    stall_after: float
    silent_after: float
    recovers: bool = False
    monitor: bool = False
    steady_for: float = 0.0  # for so long all its writes have gone through promptly
    unlisted: int = 0  # open runs past the limit
    has_runs: bool = False
    problems: tuple[str, ...] = ()  # why it needs a restart

    @property
    def title(self) -> str:
        return plain(f"{self.program} (pid {self.pid} on {self.host})", 300)


class WaitRecord(Struct, omit_defaults=True, gc=False):
    id: int  # never used again in this run, so a wait that ends and recurs is another wait
    names: tuple[str, ...]
    since: float
    any: bool = False
    timed: bool = False


class StepRecord(Struct, omit_defaults=True, gc=False):
    id: int
    parent: int | None  # None for the run itself
    name: str
    started: float
    alive: float
    agent: str | None = None
    kind: str = "step"
    waits: tuple[WaitRecord, ...] = ()
    parked: bool = False
    detached: bool = False
    paused: bool = False  # it, or a step around it, is meant to be quiet
    excused: float | None = None  # the same, until this time
    budget: float | None = None
    reported: bool = False  # its own process has an incident open on it


class RunRecord(Struct, tag="run", omit_defaults=True, gc=False):
    """One process's part of a run."""

    id: str
    steps: tuple[StepRecord, ...]  # the run itself first, and a parent before its children
    moved: float
    shared: bool = False
    completed: int = 0
    last_step: str | None = None
    last_step_at: float = 0.0
    unlisted: int = 0  # open steps past the limit
    ids: dict[str, str] = {}

    def __post_init__(self) -> None:
        known: set[int | None] = {None}
        for step in self.steps:
            if step.parent not in known or step.id in known:
                raise ValueError("the steps are not a tree")
            known.add(step.id)
            known.discard(None)
        if not self.steps:
            raise ValueError("there are no steps")

    @property
    def name(self) -> str:
        return self.steps[0].name

    def goes_by(self, wanted: str) -> bool:
        named = {storable(wanted), storable(wanted.strip())} & {self.id, self.name}
        return bool(named) or matches(wanted, self.ids)


class IncidentRecord(Struct, tag="incident"):
    incident: Incident


class Request(Struct):
    """Mail to a process."""

    action: Literal["dump", "cancel"]
    run_id: str
    reply_to: str


class Reply(Struct):
    process: str
    found: bool  # whether the run was still open
    incidents: list[Incident]


Record = RunRecord | IncidentRecord


class _Envelope(Struct):
    version: int
    data: msgspec.Raw


_ENVELOPE = msgspec.json.Decoder(_Envelope)


def encode(value: Struct) -> bytes:
    return msgspec.json.encode({"version": FORMAT, "data": value})


def storable(name: object) -> str:
    """A name or id of bounded length that is safe to show. Names that differ still do."""
    text = str(name)
    if (shown := plain(text)) == text:
        return text
    return f"{plain(shown, 100)}#{sha256(text.encode(errors='replace')).hexdigest()[:12]}"


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


class Reader:
    """Decodes what was stored. Whatever is damaged, or of another format, it skips and counts."""

    def __init__(self) -> None:
        self.damaged = 0

    def read(self, body: bytes, kind: type[T]) -> T | None:
        value: T | None = self._decode(body, kind)
        return value

    def record(self, body: bytes) -> Record | None:
        record: Record | None = self._decode(body, Record)
        return record

    def _decode(self, body: bytes, kind: Any) -> Any:
        try:
            envelope = _ENVELOPE.decode(body)
            if envelope.version == FORMAT:
                return _decoder(kind).decode(envelope.data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            pass
        self.damaged += 1
        warn_once("skipped a damaged record in the store; `stallwatch top` counts them")
        return None
