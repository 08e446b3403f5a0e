"""The monitor: an engine whose runs are copies of those in a store."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any, Self

from stallwatch.detectors import deadlock, stall
from stallwatch.engine.cases import Cases
from stallwatch.engine.engine import Engine
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident
from stallwatch.model.settings import Settings
from stallwatch.monitor import reports
from stallwatch.monitor.alerts import Outbox
from stallwatch.monitor.cases import ConfirmedCases
from stallwatch.monitor.losses import Losses
from stallwatch.monitor.orphans import Orphans
from stallwatch.store.base import StoreError
from stallwatch.store.cache import Process, RunKey, StoreCache, run_key
from stallwatch.store.member import Member
from stallwatch.store.records import Card
from stallwatch.store.remote_runs import Part, RunCopy, record_of
from stallwatch.store.urls import open_store
from stallwatch.tracking.steps import Run
from stallwatch.watchdog import built_in

POLL = 0.2
NEVER = 1e18  # as a limit; the store's JSON has no infinity
LONGEST_STEP = 2.0  # of the clock, in one poll: any more is time in which nothing was watched


class Monitor:
    """Takes a `Watchdog`'s settings. It reports and never recovers, which is for each process."""

    def __init__(
        self,
        store: str,
        *,
        on_incident: Callable[[Incident], object] | None = None,
        plugins: Iterable[object] = (),
        **given: Any,
    ) -> None:
        self.store = open_store(store)
        self._now, self._polled = 0.0, time.monotonic()
        self._progressed = -inf
        self.settings = settings = _settings(given)
        self.engine = engine = Engine(
            settings,
            {
                deadlock.detect: "the detector of declared deadlocks",
                stall.detect: "the stall timer",
            },
            [*built_in(settings, on_incident), *plugins],
            owner=self,
            clock=lambda: self._now,
        )
        self.member = Member(self.store, engine)
        self.member.card.monitor = True
        self._outbox = Outbox(self.member, engine.publish, engine.clock)
        # Its own, since an incident goes out only if no other monitor has claimed it.
        self._cases = Cases(engine.clock, self._outbox.add, engine.isolation, engine.plugins)
        self._confirmed = ConfirmedCases(self._cases, self.store, self.member.id)
        self.cached = StoreCache(self.store, engine.clock)
        self._copies: dict[RunKey, RunCopy] = {}
        self._losses = Losses(self.cached, self._describe)
        self._orphans = Orphans(self.cached, self.member.card)

    def serve(self, until: Callable[[], object]) -> None:
        self.engine.start()
        while not until():
            with guarded("polling the store"):
                self.poll()
            time.sleep(max(self._polled + POLL - time.monotonic(), 0.0))

    def poll(self, elapsed: float | None = None) -> None:
        """Read the store and look at it. `elapsed` stands in for the time since the last poll."""
        member, began = self.member, time.monotonic()
        elapsed, self._polled = began - self._polled if elapsed is None else elapsed, began
        try:
            # A store that can be read but not written is down for the processes too.
            member.write({})
            answered = time.monotonic() - began
            if member.down_since is not None:
                self._losses.note_outage(began + answered - member.down_since)
            elif answered > LONGEST_STEP:
                self._losses.note_outage(answered)
            else:
                self._now += min(elapsed, LONGEST_STEP)
            member.succeeded()
            self.cached.refresh()
            self._follow()
            for incident in self._losses.check():
                self._outbox.add(incident)
            self.engine.look(take=self._confirmed.take)
            with self.engine.isolation.alone():
                self._cases.resolve(self._now)
            self._confirmed.settle(self._now)
            for incident in self._orphans.check(self._outbox.open, self._confirmed.suspicions):
                self._outbox.adopt(incident)
            self.engine.open_elsewhere = self._orphans.open
            self._outbox.flush()
        except StoreError as error:
            member.failed(error, "no process counts as lost meanwhile", since=began)
        # A monitor that can't see the store can't vouch for an idle fleet.
        live = (each for each in self.cached.processes.values() if not each.lapsed)
        self.engine.busy_elsewhere = member.down_since is not None or any(p.runs for p in live)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self, timeout: float = 10.0) -> None:
        self.engine.close(timeout)
        if self.member.has_incidents and self.member.down_since is None:
            with suppress(StoreError):
                self.member.write({})  # what is open now is for the next monitor to resolve
        self.store.close()

    def _follow(self) -> None:
        """Only a run in which the monitor could find something gets a copy."""
        changed, self.cached.changed = self.cached.changed, set()
        for key in changed:
            copy = self._copies.get(key)
            parts = self._parts(key, copy)
            self._note_progress(self.cached.runs.get(key, {}).values())
            if copy is None and self._needs_a_look(parts.values()):
                copy = self._copies[key] = RunCopy(self.engine, next(iter(parts.values())).record)
                self.engine.runs[copy.run] = None
            if copy is not None:
                copy.show(parts)
                self._take_in(copy, copy.run)
                if not parts:
                    del self._copies[key], self.engine.runs[copy.run]

    def _note_progress(self, parts: Collection[Part]) -> None:
        """For `ping_url`. A run that has ended counts, and the jitter of an offset doesn't."""
        moved = max((record.moved + source.offset for source, record in parts), default=self._now)
        if moved > self._progressed + LONGEST_STEP:
            self._progressed = moved
            self.engine.note_progress(moved)

    def _parts(self, key: RunKey, copy: RunCopy | None) -> dict[tuple[str, str], Part]:
        """A lost process would stand in the way of the run's next attempt, so it is left out
        unless an incident is open on its steps."""
        kept = copy.sources(step for step in copy.run.steps if step.case) if copy else {}
        return {
            place: part
            for place, part in self.cached.runs.get(key, {}).items()
            if part.source.id in kept or not self._losses.is_given_up(part.source.id)
        }

    def _needs_a_look(self, parts: Collection[Part]) -> bool:
        if len(parts) > 1 and any(step.waits for _, record in parts for step in record.steps):
            return True
        return any(self._is_stricter(source.card) for source, _ in parts)

    def _take_in(self, copy: RunCopy, run: Run) -> None:
        """Leave to each process the stalls that it reports itself, and look at the rest."""
        mine = {key: self._is_stricter(part.source.card) for key, part in copy.parts.items()}
        for step in run.steps:
            if step is not run and step.case is None:
                theirs = record_of(step).budget is not None or record_of(step).reported
                step.pauses |= theirs or not mine[copy.places[step][:2]]
        roots = [record.steps[0] for _, record in copy.parts.values()]
        theirs = not all(mine.values()) or any(root.reported or root.budget for root in roots)
        theirs = run.case is None and theirs
        run.pauses = len(run.steps) == 1 and (theirs or any(root.paused for root in roots))
        if any(record.unlisted for _, record in copy.parts.values()):
            run.pauses = 1
        if self._needs_a_look(copy.parts.values()):
            run.due = -inf

    def _is_stricter(self, card: Card) -> bool:
        settings = self.settings
        shorter = settings.stall_after < card.stall_after
        shorter |= settings.silent_after < card.silent_after
        return shorter or bool(settings.budgets)

    def _describe(self, process: Process) -> Incident:
        copies = []
        for key in dict.fromkeys(run_key(process, record) for record in process.runs.values()):
            parts = self.cached.runs[key]
            copies.append(RunCopy(self.engine, next(iter(parts.values())).record))
            copies[-1].show(parts)
        return reports.loss(process, copies, self.engine.scene())


def _settings(given: dict[str, Any]) -> Settings:
    """Only limits that the monitor was given count: a default must overrule nobody's choice."""
    settings = Settings.load(**given, store="", on_stall="alert")
    limits: dict[str, Any] = {"model_patience": None, "learns": False}  # both are for each process
    if "stall_after" not in settings.chosen:
        limits["stall_after"] = NEVER
        if "silent_after" not in settings.chosen:
            limits["silent_after"] = NEVER
    return replace(settings, **limits)
