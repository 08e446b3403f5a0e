"""Incidents as one HTML page. It carries them as data, and draws only the one being read."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from stallwatch.model.text import grouped
from stallwatch.report.log import Entry
from stallwatch.report.terminal import aftermath, diagnosis, totals

MAX_WITHOUT_SCRIPT = 100  # shown as text where scripts are off, as in a mail preview


def render(entries: Sequence[Entry], title: str, problems: Sequence[str]) -> str:
    assets = files(__package__)
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    stacks: dict[tuple[tuple[str, ...], tuple[int, ...]], int] = {}  # each is written once
    incidents = [_view(entry, stacks) for entry in reversed(entries)]
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        title=title,
        totals=totals(entries),
        problems=problems,
        data={"incidents": incidents, "stacks": list(stacks)},
        fallback=incidents[:MAX_WITHOUT_SCRIPT],
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
    )


def _view(entry: Entry, stacks: dict[Any, int]) -> dict[str, object]:
    incident = entry.first
    by_stack: dict[int, list[Any]] = {}
    for culprit in incident.culprits:
        if culprit.stack:
            key = tuple(culprit.stack), tuple(culprit.user_frames)
            names = by_stack.setdefault(stacks.setdefault(key, len(stacks)), [])
            names.append(" → ".join(culprit.path[1:] or culprit.path))
    return {
        "id": incident.id,
        "at": entry.opened_at,
        "kind": incident.kind,
        "status": entry.last.status,
        "run": incident.run,
        "pid": incident.pid,
        "summary": incident.summary,
        "lines": diagnosis(entry),
        "after": aftermath(entry),
        "cycle": incident.cycle,
        "waits": [pair for pair in incident.waits if len(pair) == 2],
        "chain": incident.chain,
        "causes": [
            [group[0].blocked_on, group[0].where, [culprit.path for culprit in group]]
            for group in grouped(incident.culprits)
        ],
        "spans": [[span.name, span.started, span.ended, span.state] for span in incident.timeline],
        "stacks": list(by_stack.items()),
    }
