"""An incident as a person reads it. The first line says what happened, the last what to do."""

from __future__ import annotations

from collections import Counter

from stallwatch.model.durations import spoken
from stallwatch.model.fields import Culprit, IncidentFields
from stallwatch.model.ids import listed

MAX_GROUPS = 5
MAX_NAMES = 6


def message(incident: IncidentFields) -> str:
    return "\n".join([title(incident), *(f"  {line}" for line in body(incident))])


def title(incident: IncidentFields) -> str:
    if incident.status == "resolved":
        after = "" if incident.lasted is None else f" after {spoken(incident.lasted)}"
        if incident.kind == "breaker":
            return f"Circuit breaker closed{after}"
        if incident.stopped:
            why = (
                "cancelled" if incident.kind == "cancelled" else f"aborted for its {noun(incident)}"
            )
            return f'Run stopped{after}: "{incident.run}" was {why}'
        return f'Resolved{after}: the {noun(incident)} in "{incident.run}"'
    if incident.recovery_failed:
        if incident.kind == "cancelled":
            return f'Escalated: "{incident.run}" was cancelled, but part of it is still running'
        return f'Escalated: recovery did not settle the {noun(incident)} in "{incident.run}"'
    return incident.summary


def counted(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def noun(incident: IncidentFields) -> str:
    return "cancellation" if incident.kind == "cancelled" else incident.kind.replace("_", " ")


def lost_process(incident: IncidentFields) -> str:
    """The program, pid and host of a `process_lost`."""
    return incident.summary.removeprefix("Process lost: ").partition(" has not reported")[0]


def body(incident: IncidentFields) -> list[str]:
    done = [f"Recovery: {', '.join(_counted(incident.actions))}."] if incident.actions else []
    if incident.status == "resolved":
        return [line for line in (incident.outcome, *done) if line]
    lines = [incident.outcome, *done, incident.summary] if incident.recovery_failed else done
    if incident.run_id is not None:
        lines.append(_progress(incident))
    if incident.ids:
        lines.append(f"Ids: {listed(incident.ids)}")
    if incident.chain and " → ".join(incident.chain) not in incident.summary:
        lines.append(f"Waiting: {' → '.join(incident.chain)}")
    groups = grouped(incident.culprits)
    for group in groups[:MAX_GROUPS]:
        lines += _describe(group, incident)
    if more := sum(map(len, groups[MAX_GROUPS:])) + incident.more_culprits:
        lines.append(f"and {more} more")
    if incident.advice:
        lines.append(f"Try: {incident.advice}")
    return lines


def grouped(culprits: list[Culprit]) -> list[list[Culprit]]:
    """Culprits that wait on the same thing at the same place, the largest group first."""
    groups: dict[object, list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault(likeness(culprit), []).append(culprit)
    return sorted(groups.values(), key=len, reverse=True)


def likeness(culprit: Culprit) -> tuple[str | None, ...]:
    """What culprits of one cause have in common, in one run or across many."""
    if culprit.reason:  # the detail has times and counts in it
        return culprit.blocked_on, culprit.where, culprit.peer, culprit.reason
    return culprit.blocked_on, culprit.where, None, culprit.detail


def _progress(incident: IncidentFields) -> str:
    count = incident.steps_completed
    done = "No step done yet" if not count else f"{count} step{'s' * (count != 1)} done"
    if incident.last_step:
        done += f"; the last was {incident.last_step}, {spoken(incident.last_step_ago or 0)} ago"
    return f"{done}. Queue: {incident.queue_depth}. Run id: {incident.run_id}."


def _describe(group: list[Culprit], incident: IncidentFields) -> list[str]:
    first = group[0]
    lines = [first.detail] if first.detail else []
    if first.where:
        own = first.stack[first.user_frames[-1]] if first.user_frames else first.where
        lines.append(f"at {own}")
    names = _names([culprit.path[1:] or culprit.path for culprit in group])
    if len(group) > 1 and incident.kind == "stall":
        of = max(incident.branches, len(group))
        head = f"{len(group)} of {of} branches wait on the same thing:"
        return [head, *(f"  {line}" for line in (names, *lines))]
    if incident.kind == "stall" and incident.branches > 1:
        names += f" (1 of {incident.branches} branches)"
    return [f"{names}:" if lines else names, *(f"  {line}" for line in lines)]


def _names(paths: list[list[str]]) -> str:
    """`a → x`, `b → x` and `b → x` read as `a, b ×2 → x`."""
    tail: list[str] = []
    while len(paths) > 1 and all(len(path) > 1 and path[-1] == paths[0][-1] for path in paths):
        tail.insert(0, paths[0][-1])
        paths = [path[:-1] for path in paths]
    names = _counted([" → ".join(path) for path in paths])
    if len(names) > MAX_NAMES:
        names[MAX_NAMES:] = [f"{len(names) - MAX_NAMES} more"]
    return " → ".join([", ".join(names), *tail])


def _counted(texts: list[str]) -> list[str]:
    return [text if count == 1 else f"{text} ×{count}" for text, count in Counter(texts).items()]
