"""Decides which incidents have the same cause, whichever runs they are in."""

from __future__ import annotations

import re
from collections.abc import Hashable

from stallwatch.model.fields import Culprit
from stallwatch.model.incident import Incident
from stallwatch.model.text import likeness

_NUMBERED = re.compile(r"\b[0-9a-f]*\d[0-9a-f]*\b|\d+")
_REMOTE = ("http", "socket", "mcp")


def cause_of(incident: Incident) -> Hashable:
    if incident.kind == "breaker":  # news of one host, whose address may be all numbers
        return incident.kind, *(name for culprit in incident.culprits for name in culprit.path)
    if incident.culprits:
        return incident.kind, frozenset(map(_cause, incident.culprits))
    return incident.kind, _unnumbered(incident.summary)


def _cause(culprit: Culprit) -> Hashable:
    """A host that is down stops many different steps. Other waits are alike only at one place."""
    if culprit.blocked_on in _REMOTE and (culprit.peer or culprit.where):
        return culprit.peer or (culprit.blocked_on, culprit.where)
    step = _unnumbered("".join(culprit.path[-1:]))
    return step, culprit.blocked_on, culprit.where, _unnumbered(likeness(culprit)[-1] or "")


def _unnumbered(text: str) -> str:
    return _NUMBERED.sub("#", text)
