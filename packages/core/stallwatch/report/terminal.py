"""Incidents as text."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import click

from stallwatch.model import text
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.report.log import Entry, totals

MAX_WIDTH = 2000
BATCH = 1000  # incidents to a write
_COLOURS = {"open": "red", "escalated": "magenta", "resolved": "green"}
_STATUSES = {status: click.style(status, fg=colour) for status, colour in _COLOURS.items()}
_BOLD = click.style("{}", bold=True)

Text = tuple[str, bytes, bytes]  # the id, the diagnosis and the stacks; UTF-8 takes half the room


def show(incident: Incident, *, stacks: bool) -> Text:
    body = f"{_BOLD.format(plain(incident.summary, MAX_WIDTH))}\n{_indented(diagnosis(incident))}"
    frames = _indented(_stacks(incident)) if stacks else ""
    return plain(incident.id), body.encode(), frames.encode()


def render(entries: Sequence[Entry[Text]]) -> Iterator[str]:
    for start in range(0, len(entries), BATCH):
        yield "\n".join(map(_whole, entries[start : start + BATCH]))
    yield totals(entries)


def diagnosis(incident: Incident) -> list[str]:
    """The body of the opening alert, also where the log has only a later line."""
    return text.body(incident if incident.status == "open" else replace(incident, status="open"))


def _whole(entry: Entry[Text]) -> str:
    id_, body, stacks = entry.shown
    when = time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(entry.opened_at))
    head = f"{when}  {id_}  {_STATUSES[entry.status]}"
    return f"{head}\n{body.decode()}{_indented(entry.aftermath)}{stacks.decode()}"


def _indented(lines: Iterable[str]) -> str:
    return "".join([f"  {plain(line, MAX_WIDTH)}\n" for line in lines])


def _stacks(incident: Incident) -> Iterator[str]:
    for first, *others in text.grouped(incident.culprits):
        if first.stack:
            yield f"Stack of {' → '.join(first.path)}{f' and {len(others)} more' * bool(others)}:"
            for index, frame in enumerate(first.stack):
                yield f"  {'>' if index in first.user_frames else ' '} {frame}"
