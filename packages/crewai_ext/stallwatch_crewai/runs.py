"""Opens the step of a kickoff: a run, or a part of the run that it is made in."""

from __future__ import annotations

import sys
from typing import Any

from crewai.hooks.dispatch import HookAborted

import stallwatch
from stallwatch import Incident, Run, Step, default_watchdog
from stallwatch.adapter import current, innermost_own_line, scope
from stallwatch_crewai.marks import Tags, mark_on
from stallwatch_crewai.shells import Work

watch_everything = False
_callers: Tags[str | None] = Tags()


class StallError(stallwatch.StallError, HookAborted):
    """Also a `HookAborted`, the one error that CrewAI neither retries nor wraps."""

    _flow_listener_logged = True  # or each flow that it passes through logs the alert again

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.reason, self.source = incident.summary, "stallwatch"


def is_wanted(subject: Any) -> bool:
    return watch_everything or current() is not None or mark_on(subject) is not None


def note_caller(subject: Any, *args: Any, **kwargs: Any) -> None:
    """For a kickoff that goes on in a thread with none of the user's code on its stack."""
    if is_wanted(subject):
        _callers.set(subject, innermost_own_line(sys._getframe()))


def kickoff_step(subject: Any, name: str, kind: str, input: object) -> Step | None:
    watchdog, run_id = None, None
    if (mark := mark_on(subject)) is not None:
        watchdog = mark.watchdog
        run_id = mark.id_for(input if isinstance(input, dict) else {})
    elif watch_everything and current() is None:
        watchdog = default_watchdog()
    step = scope(name, kind, watchdog, input, id=run_id)
    if step is not None:
        step.notes = Work(subject)
        if isinstance(step, Run):
            step.called_at = innermost_own_line(sys._getframe()) or _callers.get(subject)
        if step.run.error_type is stallwatch.StallError:
            step.run.error_type = StallError
    return step
