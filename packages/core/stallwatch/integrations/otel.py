"""OpenTelemetry: an incident is an event on the span that is active in the stuck step."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterator, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any

from stallwatch.model.extras import require
from stallwatch.tracking.steps import CURRENT, Step

require("opentelemetry", extra="otel")

from opentelemetry import trace  # noqa: E402

from stallwatch.cpython.variables import is_a, variables  # noqa: E402
from stallwatch.engine.hooks import hookimpl  # noqa: E402
from stallwatch.model.fields import URGENT  # noqa: E402
from stallwatch.stacks.trail import trail_of  # noqa: E402

if TYPE_CHECKING:
    from stallwatch.detectors.scene import Scene
    from stallwatch.model.incident import Incident

MAX_STEPS = 100  # of one incident
MAX_OPEN = 10_000  # past this, the oldest incident's later events lose their parent span


class OpenTelemetry:
    """`Watchdog(plugins=[OpenTelemetry()])`. Uses the global tracer provider unless given one.

    A span is exported only when it ends, which a stuck one may never do. So each event is also
    sent at once, as a short child span.
    """

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("stallwatch", tracer_provider=tracer_provider)
        self._spans: dict[str, list[trace.Span]] = {}

    @hookimpl
    def stallwatch_opened(self, incident: Incident, steps: Sequence[Step], scene: Scene) -> None:
        found = (_active_span(step, scene) for step in steps[:MAX_STEPS])
        spans = list({id(span): span for span in found if span is not None}.values())
        self._spans[incident.id] = spans
        for oldest in list(self._spans)[:-MAX_OPEN] if len(self._spans) > MAX_OPEN else ():
            self._spans.pop(oldest, None)
        _add_event(spans, incident)  # here, since recovery is about to end these spans

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        spans = self._spans.get(incident.id, [])
        if incident.status != "open":
            _add_event(spans, incident)
        if incident.status == "resolved":
            self._spans.pop(incident.id, None)
        if incident.is_news:
            parent = trace.set_span_in_context(spans[0]) if spans else None
            span = self._tracer.start_span(_name(incident), parent, attributes=_facts(incident))
            if incident.priority >= URGENT:
                span.set_status(trace.StatusCode.ERROR, incident.summary)
            span.end()


def _add_event(spans: list[trace.Span], incident: Incident) -> None:
    for span in spans:
        if span.is_recording():
            span.add_event(_name(incident), _facts(incident))


def _name(incident: Incident) -> str:
    return f"stallwatch.{incident.kind if incident.status == 'open' else incident.status}"


def _facts(incident: Incident) -> dict[str, Any]:
    names = ("id", "kind", "status", "run", "run_id", "summary", "cycle", "quiet_for", "outcome")
    facts = {name: getattr(incident, name) for name in names}
    facts |= {f"ids.{key}": value for key, value in incident.ids.items()}
    for culprit in incident.culprits[:1]:
        facts |= {
            name: getattr(culprit, name) for name in ("path", "blocked_on", "where", "detail")
        }
    return {f"stallwatch.{name}": value for name, value in facts.items() if value}


def _active_span(step: Step, scene: Scene) -> trace.Span | None:
    """The newest span that is current in a context of this step, or else of one around it."""
    inside = [context for context in _live_contexts(step, scene) if context.get(CURRENT) is step]
    around = [[context] for each in step.lineage() if (context := each.context) is not None]
    for contexts in [inside, *around]:
        # A copy, since the stuck code has the context itself entered.
        spans = [each.copy().run(trace.get_current_span) for each in contexts]
        if spans := [span for span in spans if span.is_recording()]:
            return max(spans, key=lambda span: getattr(span, "start_time", None) or 0)
    return None


def _live_contexts(step: Step, scene: Scene) -> Iterator[Context]:
    """Python can't be asked for another thread's context, but tasks, frames and tokens hold it."""
    held = gc.get_referents(getattr(step, "_token", None))
    for sighting in trail_of(step, scene.stacks):
        if is_a(sighting.actor, asyncio.Task):
            held += gc.get_referents(sighting.actor)
        elif type(sighting.actor) is int and (job := scene.stacks.pools.jobs.get(sighting.actor)):
            held.append(job.context)
        for frame in sighting.frames:
            held += variables(frame)
    return (each for each in held if type(each) is Context)
