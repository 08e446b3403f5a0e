"""Reads an incident log, whatever a crash or an editor has done to it."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from stallwatch.model.fields import FORMAT_VERSION
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain

MAX_LINE = 16_000_000  # characters
MAX_PROBLEMS = 5  # further ones are only counted


@dataclass
class Entry:
    """One incident: how it opened, as far as the log goes back, and its latest state."""

    first: Incident
    last: Incident
    escalation: Incident | None = None

    @property
    def opened_at(self) -> float:
        return self.first.at - (self.first.lasted or 0)


@dataclass
class Log:
    entries: dict[str, Entry] = field(default_factory=dict)
    skipped: int = 0
    problems: list[str] = field(default_factory=list)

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
        entry = self.entries.setdefault(incident.id, Entry(incident, incident))
        if incident.status == "open":
            entry.first = incident
        elif entry.last.status != "resolved":
            entry.last = incident
        if incident.status == "escalated":
            entry.escalation = incident


def _parse(line: str) -> Incident:
    try:
        record = msgspec.json.decode(line)
    except msgspec.DecodeError:
        raise ValueError("cut short, or not one JSON object on one line") from None
    if not isinstance(record, dict) or not {"id", "at"} <= record.keys():
        raise ValueError('not an incident, which is an object with "id" and "at"')
    incident = msgspec.convert({"pid": 0, **record}, Incident, strict=False)
    if incident.version > FORMAT_VERSION:
        raise ValueError(f"written in format {incident.version}, by a newer stallwatch")
    datetime.fromtimestamp(incident.at - (incident.lasted or 0))
    if incident.status not in ("open", "escalated", "resolved"):
        raise ValueError(f"unknown status {incident.status!r}")
    if any(n not in range(len(c.stack)) for c in incident.culprits for n in c.user_frames):
        raise ValueError("user_frames points outside the stack")
    return incident
