"""The adapter, the error that it raises, and what all its specs share."""

from collections.abc import Iterator
from contextlib import contextmanager

from crewai.flow.async_feedback import HumanFeedbackPending

import stallwatch
from stallwatch.adapter import Adapter, Spec, Step, is_stopped

try:
    from crewai.hooks.dispatch import HookAborted
except ImportError:  # the first 1.15 releases
    HookAborted = Exception  # type: ignore[assignment, misc]


class StallError(stallwatch.StallError, HookAborted):
    """Also a `HookAborted`, the one error that CrewAI neither retries nor wraps."""

    _flow_listener_logged = True  # or each flow that it passes through logs the alert again

    def __init__(self, incident: stallwatch.Incident) -> None:
        super().__init__(incident)
        self.reason, self.source = incident.summary, "stallwatch"


adapter = Adapter(
    "crewai",
    package=__package__,
    versions={"crewai": ">=1.15,<2"},
    error_type=StallError,
    control_flow=[HumanFeedbackPending],
)

# A context variable: the events that have started and not yet ended.
open_events = adapter.private("crewai.events.event_context:_event_id_stack", "pairing events")


class EmitsEvents(Spec):
    """A stopped call never emits its end event, and CrewAI would pair all later ones wrongly."""

    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        events = open_events()
        before = events and events.get()
        try:
            yield
        except BaseException:
            if events and is_stopped(step):
                events.set(before)
            raise
