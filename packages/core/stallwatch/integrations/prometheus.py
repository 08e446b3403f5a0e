"""Prometheus: gauges that are worked out at the scrape, and counters of incidents by kind."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stallwatch.engine.hooks import hookimpl
from stallwatch.model.extras import require

require("prometheus_client", extra="prometheus")

from prometheus_client import REGISTRY, CollectorRegistry, Metric  # noqa: E402
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily  # noqa: E402

if TYPE_CHECKING:
    from stallwatch.engine.engine import Engine
    from stallwatch.model.incident import Incident

# Always exported, since `increase()` misses a series' first count. Any other kind is "other".
KINDS = (
    "stall", "deadlock", "livelock", "runaway", "dead_end", "exit_hang", "process_lost", "breaker",
    "cancelled", "other",
)  # fmt: skip


class Prometheus:
    """`Watchdog(plugins=[Prometheus()])`. Make one for each registry; watchdogs can share it."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
        self._counts: Counter[tuple[str, str]] = Counter()
        registry.register(self)

    @hookimpl
    def stallwatch_start(self, engine: Engine) -> None:
        self._engines[id(engine)] = engine

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        self._counts[incident.kind if incident.kind in KINDS else "other", incident.status] += 1

    def collect(self) -> Iterator[Metric]:
        engines = [each for ref in self._engines.valuerefs() if (each := ref())]
        runs = [run for engine in engines for run in list(engine.runs)]
        quiet = (run.clock() - run.moved for run in runs if not run.humans)
        yield GaugeMetricFamily("stallwatch_open_runs", "Runs that are open.", len(runs))
        yield GaugeMetricFamily(
            "stallwatch_seconds_since_progress",
            "Since the quietest open run made progress, leaving out runs that wait for a person.",
            max(quiet, default=0.0),
        )
        opened = CounterMetricFamily("stallwatch_incidents", "Incidents opened.", labels=["kind"])
        escalated = CounterMetricFamily(
            "stallwatch_escalations", "Incidents that recovery did not settle.", labels=["kind"]
        )
        still_open = GaugeMetricFamily(
            "stallwatch_open_incidents", "Incidents that have not resolved.", labels=["kind"]
        )
        counts = self._counts
        for kind in KINDS:
            opened.add_metric([kind], counts[kind, "open"])
            escalated.add_metric([kind], counts[kind, "escalated"])
            still_open.add_metric([kind], max(counts[kind, "open"] - counts[kind, "resolved"], 0))
        yield from (opened, escalated, still_open)
