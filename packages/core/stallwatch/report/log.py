"""Reads an incident log, whatever a crash or an editor has done to it.

A log can hold hundreds of thousands of incidents. Each is turned into its part of the output as it
is read, and only that is kept.
"""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from stallwatch.model.durations import spoken
from stallwatch.model.fields import FORMAT_VERSION
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain

MAX_LINE = 16_000_000  # characters
MAX_PROBLEMS = 5  # further ones are only counted

Shown = TypeVar("Shown")


@dataclass(slots=True)
class Entry(Generic[Shown]):
    """One incident: how it opened, as far as the log goes back, and its latest state."""

    shown: Shown
    kind: str
    opened_at: float
    status: str = "open"
    recovery: str = ""
    escalation: str = ""
    resolution: str = ""

    @property
    def aftermath(self) -> list[str]:
        return [line for line in (self.recovery, self.escalation, self.resolution) if line]


class Log(Generic[Shown]):
    """`show` is given the opening of each incident that is `wanted`, or else its first line."""

    def __init__(
        self, show: Callable[[Incident], Shown], wanted: Callable[[Incident], bool]
    ) -> None:
        self._show, self._wanted = show, wanted
        self.entries: dict[str, Entry[Shown]] = {}
        self.unwanted: set[str] = set()
        self.skipped = 0
        self.problems: list[str] = []

    def read(self, name: str, file: io.BufferedReader) -> None:
        encoding = json.detect_encoding(file.peek(4)[:4])
        text = io.TextIOWrapper(file, encoding, errors="replace")
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
            if line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their BOMs
                try:
                    self._add(_parse(line))
                except (ValueError, OverflowError, OSError, RecursionError) as error:
                    self.skipped += 1
                    if len(self.problems) < MAX_PROBLEMS:
                        self.problems.append(plain(f"{name}, line {number}: {error}", 300))
        text.detach()

    def _add(self, incident: Incident) -> None:
        status, entry = incident.status, self.entries.get(incident.id)
        if entry is None and not self._wanted(incident):
            self.unwanted.add(incident.id)
            return
        if entry is None or status == "open":
            opening = self._show(incident), incident.kind, opened_at(incident)
            if entry is not None:
                entry.shown, entry.kind, entry.opened_at = opening
                return
            entry = self.entries[incident.id] = Entry(*opening)
        if entry.status != "resolved":
            entry.status = status
            entry.recovery = f"Recovery: {', '.join(incident.actions)}." if incident.actions else ""
            if status == "resolved":
                entry.resolution = _later(incident)
        if status == "escalated":
            entry.escalation = _later(incident)


def opened_at(incident: Incident) -> float:
    return incident.at - (incident.lasted or 0)


def totals(entries: Sequence[Entry[Any]]) -> str:
    if not entries:
        return "No incidents."
    kinds = Counter(entry.kind for entry in entries).most_common(10)
    unresolved = sum(entry.status != "resolved" for entry in entries)
    return (
        f"{len(entries):,} incident{'s' * (len(entries) != 1)} "
        f"({', '.join(f'{plain(kind)}: {count:,}' for kind, count in kinds)}); "
        f"{unresolved:,} unresolved."
    )


def _later(incident: Incident) -> str:
    if not incident.is_news:
        return ""
    after = "" if incident.lasted is None else f" after {spoken(incident.lasted)}"
    return f"{incident.status.capitalize()}{after}. {incident.outcome}".strip()


@dataclass(frozen=True, kw_only=True)
class _Logged(Incident):
    """A new incident makes up these fields. One that is read must not."""

    id: str = ""
    at: float = float("nan")
    pid: int = 0


_decode = msgspec.json.Decoder(_Logged, strict=False).decode


def _parse(line: str) -> Incident:
    try:
        incident = _decode(line)
    except msgspec.DecodeError as error:
        _check_outline(line)
        raise ValueError(error) from None
    if not incident.id or incident.at != incident.at:
        _check_outline(line)
    if incident.version > FORMAT_VERSION:
        raise ValueError(f"written in format {incident.version}, by a newer stallwatch")
    datetime.fromtimestamp(opened_at(incident))
    if incident.status not in ("open", "escalated", "resolved"):
        raise ValueError(f"unknown status {incident.status!r}")
    for culprit in incident.culprits:
        if (own := culprit.user_frames) and not 0 <= min(own) <= max(own) < len(culprit.stack):
            raise ValueError("user_frames points outside the stack")
    return incident


def _check_outline(line: str) -> None:
    try:
        record = msgspec.json.decode(line)
    except msgspec.DecodeError:
        raise ValueError("cut short, or not one JSON object on one line") from None
    if not isinstance(record, dict) or not {"id", "at"} <= record.keys():
        raise ValueError('not an incident, which is an object with "id" and "at"')
