"""Incidents as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

import click

from stallwatch.model import text
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain
from stallwatch.report.log import Entry

MAX_WIDTH = 2000
_COLOURS = {"open": "red", "escalated": "magenta", "resolved": "green"}


def render(entries: Sequence[Entry], *, stacks: bool) -> Iterator[str]:
    for entry in entries:
        when = datetime.fromtimestamp(entry.opened_at).astimezone()
        status = click.style(entry.last.status, fg=_COLOURS[entry.last.status])
        lines = [*diagnosis(entry), *aftermath(entry), *(_stacks(entry) if stacks else ())]
        yield f"{when:%Y-%m-%d %H:%M:%S %z}  {plain(entry.first.id)}  {status}"
        yield click.style(plain(entry.first.summary, MAX_WIDTH), bold=True)
        yield from (f"  {plain(line, MAX_WIDTH)}" for line in lines)
        yield ""
    yield totals(entries)


def diagnosis(entry: Entry) -> list[str]:
    """The body of the opening alert, also where the log has only a later line."""
    return text.body(replace(entry.first, status="open"))


def aftermath(entry: Entry) -> list[str]:
    lines = [f"Recovery: {', '.join(entry.last.actions)}."] if entry.last.actions else []
    for later in (entry.escalation, entry.last if entry.last.status == "resolved" else None):
        if later is not None and later.is_news:
            after = "" if later.lasted is None else f" after {spoken(later.lasted)}"
            lines.append(f"{later.status.capitalize()}{after}. {later.outcome}".strip())
    return lines


def totals(entries: Sequence[Entry]) -> str:
    if not entries:
        return "No incidents."
    kinds = Counter(plain(entry.first.kind) for entry in entries).most_common(10)
    unresolved = sum(entry.last.status != "resolved" for entry in entries)
    return (
        f"{len(entries):,} incident{'s' * (len(entries) != 1)} "
        f"({', '.join(f'{kind}: {count:,}' for kind, count in kinds)}); {unresolved:,} unresolved."
    )


def _stacks(entry: Entry) -> Iterator[str]:
    for first, *others in text.grouped(entry.first.culprits):
        if first.stack:
            yield f"Stack of {' → '.join(first.path)}{f' and {len(others)} more' * bool(others)}:"
            for index, frame in enumerate(first.stack):
                yield f"  {'>' if index in first.user_frames else ' '} {frame}"
