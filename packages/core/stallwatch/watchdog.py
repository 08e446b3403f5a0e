"""The watchdog: holds the open runs, shows them to the detectors and passes on what they find."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, Self

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.engine.cases import Cases
from stallwatch.engine.delivery import Delivery
from stallwatch.engine.plugins import Plugins, built_in, call_one, on_import
from stallwatch.engine.process import NO_LATE_THREADS, is_starting_worker, is_worker, process
from stallwatch.model.errors import SettingError
from stallwatch.model.guard import guarded
from stallwatch.model.settings import Settings
from stallwatch.recovery import interrupts
from stallwatch.tracking.runs import Run
from stallwatch.tracking.steps import current

if TYPE_CHECKING:
    from stallwatch.model.durations import Duration
    from stallwatch.model.http_limits import HttpLimits
    from stallwatch.model.incident import Incident
    from stallwatch.model.policy import Policy

SETTLE = 0.5  # how soon after a step opens or closes its run gets a look
STOP_SHARE = 0.2  # of the time that `close` has, the part that a flush must leave to the stop hooks


class Watchdog:
    """Watches runs. A setting that isn't given comes from its `STALLWATCH_<NAME>` variable.

    With a `clock` of its own a watchdog has no thread, and looks only when `look` is called.
    """

    def __init__(
        self,
        *,
        stall_after: Duration | None = None,
        silent_after: Duration | None = None,
        budgets: Mapping[str, Duration] | str | None = None,
        on_stall: Policy | Mapping[str, Policy] | None = None,
        http: HttpLimits | Mapping[str, Any] | str | None = None,
        notify: Sequence[str] | str | None = None,
        notifly_url: str | None = None,
        notifly_token: str | None = None,
        ping_url: str | None = None,
        ping_when_idle: bool | None = None,
        incident_log: str | os.PathLike[str] | None = None,
        store: str | None = None,
        run_id: str | None = None,
        on_incident: Callable[[Incident], object] | None = None,
        plugins: Iterable[object] = (),
        clock: Callable[[], float] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self.settings = settings = Settings.load(**given)
        if on_incident is not None and not callable(on_incident):
            raise SettingError(
                f"on_incident: expected a callable, got {type(on_incident).__name__}"
            )
        if isinstance(plugins, str) or not isinstance(plugins, Iterable):
            raise SettingError("plugins: expected a list of plugin objects")
        self.plugins = Plugins([*built_in(settings, on_incident), *plugins])
        self.clock = clock or time.monotonic
        self.threaded = clock is None
        limits = (settings.stall_after, settings.silent_after, *settings.budgets.values())
        self.settle = min(SETTLE, *limits)
        self._begin()
        on_import("attach")  # whatever a watched run starts is watched too, on any framework
        interrupts.prepare(recovering=settings.on_stall.recovers)
        self._idle_pings_asked_in = (
            os.getpid() if ping_when_idle and not is_starting_worker() else 0
        )
        if self._starts_at_once():
            self.start()

    def _starts_at_once(self) -> bool:
        if self.settings.ping_url and self.pings_when_idle:
            return True  # a process is idle before its first run too
        return NO_LATE_THREADS and self.threaded and not is_worker()

    @property
    def pings_when_idle(self) -> bool:
        """A pool's idle worker must not vouch for its parent, so it doesn't inherit the setting."""
        own = self._idle_pings_asked_in == os.getpid()
        return self.settings.ping_when_idle and (own or not is_worker())

    def _begin(self) -> None:
        """Set up all that belongs to one process."""
        self.token = os.urandom(4).hex()
        self.runs: dict[Run, None] = {}
        self.cases = Cases(self)
        self.delivery = Delivery(self.plugins)
        # Told of each run that closes, on the run's own thread. Too hot a path for pluggy.
        self.on_release: Callable[[Run], None] | None = None
        self.on_first_run: Callable[[], None] | None = None
        self._close_by = inf
        self._last_progress = -inf
        self._closing: deque[Run] = deque()
        self._lock = threading.RLock()
        self._started = False

    def run(self, name: str, *, id: str | None = None) -> Run:
        """A run, to use in a `with`. Processes that share a store share the runs of equal `id`."""
        return Run(self, name, self.settings.run_id if id is None else str(id))

    def cancel(self, run_id: str) -> bool:
        """Stop a run and all inside it; its caller gets a `StallError`. False if it isn't open."""
        runs = [run for run in list(self.runs) if run.id == str(run_id)]
        with self._lock:
            for run in runs:
                self.cases.cancel(run, Scene(self, [run]))
        process.wake()
        return bool(runs)

    def diagnose(self, run: Run) -> Incident:
        """What each open step of a run is doing now. It opens no incident and alerts nobody."""
        return self.cases.dump(run, Scene(self, [run]))

    def publish(self, incident: Incident) -> None:
        """Hand an incident to every channel. Never blocks."""
        self.start()
        self.delivery.send(incident)

    def flush(self, timeout: float = 10.0) -> bool:
        """Wait until what has been found so far is delivered. False if the time ran out."""
        deadline = time.monotonic() + timeout
        if self._lock.acquire(timeout=timeout):
            try:
                scene = self._detect([r for r in list(self.runs) if r.loops or r.dead_ends])
                self.cases.resolve(scene.now)
            finally:
                self._lock.release()
        return self.delivery.flush(deadline)

    def close(self, timeout: float = 10.0) -> None:
        """Flush, and let go of threads and connections until the next run. Called at exit."""
        if self._started:
            self._close_by = time.monotonic() + timeout
            self.flush(timeout * (1 - STOP_SHARE))
            self._started = False
            process.forget(self)
            self.plugins.call("stallwatch_stop")
            self.delivery.stop()

    @property
    def time_to_close(self) -> float:
        """For a stop hook: what is left of the time that `close` was given."""
        return max(self._close_by - time.monotonic(), 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def last_progress(self) -> float:
        """When any run last made real progress, on this watchdog's clock."""
        return max([self._last_progress, *(run.progressed for run in list(self.runs))])

    @property
    def busy(self) -> bool:
        return bool(self.runs or self._closing or self.cases.pending)

    @property
    def due(self) -> float:
        """When the next look is needed."""
        if self._closing or self.cases.pending:
            return -inf
        return min([run.due for run in list(self.runs)], default=inf)

    def look_by(self, when: float) -> None:
        if when < process.next_tick and self.threaded:
            process.wake()

    def start(self) -> None:
        """Start the threads. The first run does that."""
        if self._started:
            return
        with self._lock:
            if not self._started:
                self._started = True
                with guarded("starting the watchdog"):
                    self.delivery.start()
                    process.serve(self)
                self.plugins.call("stallwatch_start", watchdog=self)

    def admit(self, run: Run) -> None:
        self.runs[run] = None
        if not self._started:
            self.start()
        if (on_first_run := self.on_first_run) is not None:
            self.on_first_run = None
            with guarded("noting the first run"):
                on_first_run()
        process.note_run()

    def release(self, run: Run) -> None:
        if not run.failed:
            run.progressed = self.clock()
        if run.progressed > self._last_progress:
            self._last_progress = run.progressed
        if run.loops or run.dead_ends:
            self._closing.append(run)
            process.wake()
        self.runs.pop(run, None)
        if (on_release := self.on_release) is not None:
            with guarded("noting the end of a run"):
                on_release(run)

    def look(self, now: float | None = None) -> None:
        """Run the detectors over the runs that are due, and move recoveries along."""
        with self._lock:
            now = self.clock() if now is None else now
            scene = self._detect([run for run in list(self.runs) if run.due <= now], now)
            self.cases.stopper.advance(scene)
            self.cases.resolve(scene.now)

    def look_now(self, run: Run) -> None:
        """From one of the run's own threads: have recovery act on the run before it goes on."""
        if self.settings.on_stall.recovers:
            with self._lock:
                self._detect([run])

    def _detect(self, runs: list[Run], now: float | None = None) -> Scene:
        for run in runs:
            run.due = inf  # first, so that a step that moves during the look asks for another
        closed = [self._closing.popleft() for _ in range(len(self._closing))]
        scene = Scene(self, runs, closed, now)
        for detector in self.plugins.implementing("stallwatch_detect"):
            findings: list[Finding] = call_one(detector, scene=scene)
            for finding in findings:
                with guarded("opening an incident"):
                    self.cases.take(finding, scene)
        self.cases.treat(scene)
        return scene

    def discount(self, seconds: float, now: float) -> None:
        """So many seconds have passed in which the program was not allowed to run."""
        for run in list(self.runs):
            if not run.cases:  # a time that moves on would pass for work that has resumed
                run.moved = min(run.moved + seconds, now)
            for wait in list(run.waits):
                wait.since = min(wait.since + seconds, now)
            for step in [step for step in list(run.steps) if step.case is None]:
                step.alive = min(step.alive + seconds, now)
                step.started = min(step.started + seconds, now)
                if step.excused < now:
                    step.excused = min(step.excused + seconds, now)

    def after_fork(self) -> None:
        """The parent's runs stay the parent's. One comes back if this process adds a step to it."""
        inherited, mine = list(self.runs), current()
        self._begin()
        for run in inherited:
            for step in run.steps:
                step.parked = True
            run.steps.clear()
            run.waits.clear()
            run.cases = run.loops = ()
            run.due, run.inherited = inf, True
        if mine is not None:
            mine.run.moved = self.clock()


_default: Watchdog | None = None
_make_default: Callable[[], Watchdog] = Watchdog


def default_watchdog() -> Watchdog:
    """The process's own watchdog, set up from the environment when it is first needed."""
    global _default
    if _default is None:
        made = _make_default()
        _default = _default or made
    return _default


def set_default_watchdog(watchdog: Watchdog | None) -> None:
    global _default
    _default = watchdog


def make_default_with(factory: Callable[[], Watchdog]) -> None:
    global _make_default
    _make_default = factory


def existing_default() -> Watchdog | None:
    return _default
