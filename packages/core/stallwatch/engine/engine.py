"""The engine behind a watchdog: its open runs, and what each look at them does."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf
from typing import Any

from pluggy import HookImpl

from stallwatch.cpython import abandoning, interrupts, patches
from stallwatch.cpython.blocking import setting_up
from stallwatch.cpython.collector import collector_deferred, end_deferral
from stallwatch.cpython.processes import is_starting_worker, is_worker
from stallwatch.cpython.threads import RLock, monotonic
from stallwatch.detectors.scene import Detector, Scene
from stallwatch.engine.cases import Cases
from stallwatch.engine.delivery import Delivery
from stallwatch.engine.detection import Detection, Take
from stallwatch.engine.isolation import Isolation
from stallwatch.engine.learning import Learning
from stallwatch.engine.plugins import Plugins, call, name_of
from stallwatch.engine.scheduler import scheduler
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident
from stallwatch.model.libraries import LIBRARIES, Library
from stallwatch.model.settings import Settings
from stallwatch.recovery import effects, keeping, preparing
from stallwatch.recovery.names import UnmatchedNames
from stallwatch.stacks import deaths, starters
from stallwatch.tracking import pool_jobs
from stallwatch.tracking.steps import Run, Step, current
from stallwatch.tracking.stoppable import Job

SETTLE = 0.5  # how soon after a step opens or closes its run gets a look
STOP_SHARE = 0.2  # of the time that `close` has, the part that a flush must leave to the stop hooks
_ALWAYS = (
    deaths.recording,
    starters.recording,
    pool_jobs.following,
    abandoning.log_filter,
    interrupts.monitoring_tool,
)


class Engine:
    """With a `clock` of its own an engine has no thread, and looks only when `look` is called.

    `owner` is what plugins get as `watchdog`. Detectors run in order, and those of plugins last.
    """

    def __init__(
        self,
        settings: Settings,
        detectors: Mapping[Detector, str],
        plugins: Iterable[object],
        *,
        owner: object,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.settings, self.owner = settings, owner
        self.plugins = Plugins(plugins)
        self.clock, self.threaded = clock or monotonic, clock is None
        self.shortest_limit = settings.shortest_limit
        self.settle = min(SETTLE, self.shortest_limit)
        self._detectors = dict(detectors)
        self.learning = learning = Learning(settings) if settings.learns else None
        if learning is not None:
            self._detectors[learning.detect] = "the timer of learned limits"
        for hook in self.plugins.implementing("stallwatch_detect"):
            self._detectors[partial(_detect_with, hook)] = f"the plugin {name_of(hook.plugin)}"
        self._libraries: list[Library] = []
        for hook in self.plugins.implementing("stallwatch_libraries"):
            with guarded(f"the plugin {name_of(hook.plugin)}"):
                self._libraries += call(hook) or ()
        self._libraries += LIBRARIES
        self._made_in = 0 if is_starting_worker() else os.getpid()
        self._begin()
        self._prepare()
        scheduler.tell_of_forks(self)

    def _begin(self) -> None:
        """Set up all that belongs to one process."""
        self.token = os.urandom(4).hex()
        self.runs: dict[Run, None] = {}
        self.isolation = Isolation()
        self.cases = Cases(self.clock, self.publish, self.isolation, self.plugins)
        self._detection = Detection(self._detectors, self.isolation, paced=self.threaded)
        self._delivery = Delivery(self.plugins)
        # Told of each run that closes, on the run's own thread. Too hot a path for pluggy.
        self.on_release: Callable[[Run], None] | None = None
        self._names = UnmatchedNames(self.settings)
        self._notes_effects = self.settings.on_stall.retries
        is_needed = self._notes_effects or self._names.left or self.learning
        keeps = self.settings.on_stall.retries_work
        self.around_tool: Callable[[Step, bool], Job] | None = (
            keeping.around_tool if keeps else None
        )
        self.on_step_end: Callable[[Step, float], None] | None = (
            self._note_end if is_needed else None
        )
        # For a monitor, whose runs are in other processes, as are some senders of its alerts.
        self.busy_elsewhere = False
        self.open_elsewhere: list[Incident] = []
        self._close_by = inf
        self._last_progress = -inf
        self._closing: deque[Run] = deque()
        self._starting = RLock()
        self._started = self._has_run = False

    def _prepare(self) -> None:
        """Make the changes to the process that `close` takes back."""
        for patch in _ALWAYS:
            patch.hold(self)
        preparing.prepare(self)
        self.plugins.call("stallwatch_prepare", engine=self)

    def start(self) -> None:
        """Start the threads. The first run does that."""
        if self._started:
            return
        with self._starting, setting_up():
            if not self._started:
                self._started = True
                with guarded("starting the watchdog"):
                    self._prepare()
                    self._delivery.start()
                    scheduler.serve(self)
                if scheduler.lacks_thread:
                    self.on_step_end = self._note_end
                self.plugins.call("stallwatch_start", watchdog=self.owner, engine=self)

    def close(self, timeout: float) -> None:
        if was_started := self._started:
            self._close_by = monotonic() + timeout
            self._names.warn(list(self.runs))
            self.flush(timeout * (1 - STOP_SHARE))
            self.plugins.call("stallwatch_stop")
        # All at once, or a start on another thread would lose what it has just set up.
        with self._starting:
            if was_started:
                self._started = self._has_run = False
                self._delivery.stop()
            if not self.runs and not self._started:  # a run that is still open stays watched
                scheduler.forget(self)
                patches.release_all(self)

    @property
    def time_to_close(self) -> float:
        """For a stop hook: what is left of the time that `close` was given."""
        return max(self._close_by - monotonic(), 0.0)

    def admit(self, run: Run) -> None:
        self.runs[run] = None
        if not self._has_run:
            self._has_run = True
            # Starting is not the run's time. A stop meanwhile would find no thread to stop.
            began, run.due = self.clock(), inf
            self.start()
            with setting_up():
                self.plugins.call("stallwatch_first_run")
            now = self.clock()
            run.discount(now - began, now)
            run.look_by(now + self.settle)
        if scheduler.note_run():
            preparing.prepare(self)

    def release(self, run: Run) -> None:
        if not run.failed:
            run.progressed = self.clock()
        if run.progressed > self._last_progress:
            self._last_progress = run.progressed
        if run.may_have_findings:
            self._closing.append(run)
            self.look_by(-inf)
        self.runs.pop(run, None)
        if (on_release := self.on_release) is not None:
            with guarded("noting the end of a run"):
                on_release(run)

    def _note_end(self, step: Step, now: float) -> None:
        if self._notes_effects:  # first, since a safe retry depends on it
            effects.note_end(self.settings.on_stall, step)
        if self._names.left:
            self._names.note(step)
        if self.learning is not None:
            self.learning.note_close(step, now)
        if scheduler.lacks_thread:
            scheduler.wake()

    def note_progress(self, when: float) -> None:
        self._last_progress = max(self._last_progress, when)

    @property
    def last_progress(self) -> float:
        """When any run last made real progress, on this engine's clock."""
        return max([self._last_progress, *(run.progressed for run in list(self.runs))])

    @property
    def busy(self) -> bool:
        return bool(self.runs or self._closing or self.cases.pending or self.busy_elsewhere)

    @property
    def pings_when_idle(self) -> bool:
        """A pool's idle worker must not vouch for its parent, so it doesn't inherit the setting."""
        asked_here = self._made_in == os.getpid() and "ping_when_idle" in self.settings.given
        return self.settings.ping_when_idle and (asked_here or not is_worker())

    def look_by(self, when: float) -> None:
        if when < scheduler.next_tick and self.threaded:
            scheduler.wake()

    def next_look(self, now: float) -> float:
        if self._closing or self.cases.pending:
            return -inf
        if self._detection.allowance.left(now) <= 0:
            return inf  # the scheduler's slowest tick is soon enough for deadlines
        return min([run.due for run in list(self.runs)], default=inf)

    def scene(self, now: float | None = None, closed: Iterable[Run] = ()) -> Scene:
        scene = Scene(
            self.clock() if now is None else now,
            self.settings,
            self.runs,
            closed=list(closed),
            leaving_since=self._leaving_since(),
        )
        scene.libraries = self._libraries
        return scene

    def _leaving_since(self) -> tuple[float, float] | None:
        ended = None if self.runs else scheduler.leaving_since(self)
        return None if ended is None else (ended, max(ended, self._last_progress))

    def _closing_scene(self, now: float | None = None) -> Scene:
        return self.scene(now, (self._closing.popleft() for _ in range(len(self._closing))))

    def look(self, now: float | None = None, take: Take | None = None) -> None:
        """Run the detectors over the runs that are due, and move recoveries along."""
        with self.isolation.alone(), collector_deferred():
            scene = self._closing_scene(now)
            self._detection.look(scene, list(self.runs), take or self.cases.take)
            self.cases.recover(scene)
            self.cases.resolve(scene.now)
            del scene  # and all that it has read, before the collector may count it

    def flush(self, timeout: float) -> bool:
        deadline = monotonic() + timeout
        with self.isolation.alone(timeout) as alone:
            if alone:
                scene = self._closing_scene()
                runs = [run for run in list(self.runs) if run.may_have_findings]
                if runs or scene.closed:  # a plugin's detector may block, and this is the caller
                    self._detection.look_at(scene, runs, self.cases.take, scene.closed)
                self.cases.plan(scene)
                self.cases.resolve(scene.now)
        return self._delivery.flush(deadline)

    def publish(self, incident: Incident) -> None:
        """Hand an incident to every channel. Never blocks."""
        self.start()
        self._delivery.send(incident)

    def cancel(self, run_id: str) -> bool:
        runs = [run for run in list(self.runs) if run.id == run_id]
        with self.isolation.alone():
            for run in runs:
                self.cases.cancel(run, self.scene())
        self.look_by(-inf)
        return bool(runs)

    def dump(self, run: Run) -> Incident:
        """What each open step of a run is doing now. It opens no incident and alerts nobody."""
        return self.cases.dump(run, self.scene())

    def discount(self, seconds: float, now: float) -> None:
        """So many seconds have passed in which the program was not allowed to run."""
        for run in list(self.runs):
            run.discount(seconds, now)

    def take_over(self) -> None:
        """The last look is stuck, and with it the next looks that it was to ask for."""
        self.isolation.take_over()
        end_deferral()
        for run in list(self.runs):
            run.due = run.deadline = -inf

    def after_fork(self) -> None:
        """The parent's runs stay the parent's. One comes back if this process adds a step to it."""
        inherited, mine = list(self.runs), current()
        self._begin()
        if self.learning is not None:
            self.learning.history.leave_to_parent()
        for run in inherited:
            run.leave_to_parent()
        if mine is not None and mine.run.host is self:
            mine.run.moved = self.clock()


def _detect_with(hook: HookImpl, scene: Scene) -> Any:
    return call(hook, scene=scene)
