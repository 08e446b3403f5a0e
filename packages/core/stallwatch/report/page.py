"""Incidents as one HTML page. It carries them as data, and draws only the one being read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import jinja2
from msgspec.json import decode, encode

from stallwatch.model.incident import Incident
from stallwatch.model.text import grouped
from stallwatch.report.log import Entry, opened_at, totals
from stallwatch.report.terminal import diagnosis

MAX_WITHOUT_SCRIPT = 100  # shown as text where scripts are off, as in a mail preview

View = tuple[bytes, tuple[tuple[bytes, bytes], ...]]  # as JSON: the opening, and (stack, steps)


class Page:
    def __init__(self) -> None:
        self._stacks: dict[bytes, bytes] = {}  # many incidents share a stack, which is kept once

    def show(self, incident: Incident) -> View:
        by_stack: dict[bytes, list[str]] = {}
        for culprit in incident.culprits:
            if culprit.stack:
                stack = encode([culprit.stack, culprit.user_frames])
                names = by_stack.setdefault(self._stacks.setdefault(stack, stack), [])
                names.append(" → ".join(culprit.path[1:] or culprit.path))
        stacks = tuple([(stack, encode(names)) for stack, names in by_stack.items()])
        return encode(_opening(incident)), stacks

    def render(
        self, entries: Sequence[Entry[View]], title: str, problems: Sequence[str]
    ) -> Iterator[str]:
        assets = files(__package__)
        environment = jinja2.Environment(autoescape=True)
        latest = entries[: -MAX_WITHOUT_SCRIPT - 1 : -1]
        return environment.from_string((assets / "page.html").read_text("utf-8")).generate(
            title=title,
            totals=totals(entries),
            problems=problems,
            # Only a "<" can end a script element, and in JSON it is always inside a string.
            data=(part.decode().replace("<", "\\u003c") for part in _data(entries)),
            fallback=[{**decode(entry.shown[0]), "after": entry.aftermath} for entry in latest],
            style=(assets / "page.css").read_text("utf-8"),
            script=(assets / "page.js").read_text("utf-8"),
        )


def _data(entries: Sequence[Entry[View]]) -> Iterator[bytes]:
    """`{"incidents": [...], "stacks": [...]}` in pieces, the latest incident first."""
    numbers: dict[bytes, int] = {}
    yield b'{"incidents":['
    for index, entry in enumerate(reversed(entries)):
        opening, stacks = entry.shown
        used = [b"[%d,%b]" % (numbers.setdefault(s, len(numbers)), names) for s, names in stacks]
        end = encode({"status": entry.status, "after": entry.aftermath})
        yield b'%b%b,"stacks":[%b],%b' % (
            b"," * bool(index),
            opening[:-1],
            b",".join(used),
            end[1:],
        )
    yield b'],"stacks":[%b]}' % b",".join(numbers)


def _opening(incident: Incident) -> dict[str, Any]:
    return {
        "id": incident.id,
        "at": opened_at(incident),
        "kind": incident.kind,
        "run": incident.run,
        "pid": incident.pid,
        "summary": incident.summary,
        "lines": diagnosis(incident),
        "cycle": incident.cycle,
        "waits": [pair for pair in incident.waits if len(pair) == 2],
        "chain": incident.chain,
        "causes": [
            [group[0].blocked_on, group[0].where, [culprit.path for culprit in group]]
            for group in grouped(incident.culprits)
        ],
        "spans": [[span.name, span.started, span.ended, span.state] for span in incident.timeline],
    }
