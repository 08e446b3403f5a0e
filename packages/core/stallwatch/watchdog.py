"""`Watchdog`: reads the settings, and wires the built-in detectors and plugins to an engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from stallwatch.alerts import callback, channels, jsonl, logger
from stallwatch.cpython.blocking import setting_up
from stallwatch.cpython.processes import NO_LATE_THREADS, is_worker
from stallwatch.cpython.threads import RLock
from stallwatch.detectors import (
    dead_end,
    deadlock,
    exit_hang,
    inferred,
    livelock,
    runaway,
    stall,
    stranded,
    unanswered,
)
from stallwatch.detectors.scene import Detector
from stallwatch.engine.default import default
from stallwatch.engine.engine import Engine
from stallwatch.engine.health import Health, health_of
from stallwatch.engine.plugins import on_import
from stallwatch.http import plugin as http
from stallwatch.integrations import mcp
from stallwatch.model.durations import Duration
from stallwatch.model.errors import SettingError
from stallwatch.model.guard import warn_once
from stallwatch.model.http_limits import HttpLimits
from stallwatch.model.ids import chosen
from stallwatch.model.incident import Incident
from stallwatch.model.policy import Policy
from stallwatch.model.settings import Settings, variables
from stallwatch.tracking.steps import Run


class Watchdog:
    """Watches runs. A setting that isn't given comes from its `STALLWATCH_<NAME>` variable.

    With a `clock` of its own a watchdog has no thread, and looks only when `look` is called.
    """

    @setting_up()
    def __init__(
        self,
        *,
        stall_after: Duration | None = None,
        silent_after: Duration | None = None,
        human_limit: Duration | None = None,
        budgets: Mapping[str, Duration] | str | None = None,
        caps: Mapping[str, Duration | None] | str | None = None,
        may_repeat: Sequence[str] | str | None = None,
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
        metadata_keys: Sequence[str] | str | None = None,
        on_incident: Callable[[Incident], object] | None = None,
        plugins: Iterable[object] = (),
        clock: Callable[[], float] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        if isinstance(plugins, str) or not isinstance(plugins, Iterable):
            raise SettingError("plugins: expected a list of plugin objects")
        if clock is not None and not callable(clock):
            raise SettingError("clock: expected a function that returns the time in seconds")
        self._given: dict[str, Any] = given | {"plugins": list(plugins)}
        self._variables = variables()
        self._follows_variables = self._has_run = False
        self._first_run = RLock()
        self._wire()
        on_import("attach")  # whatever a watched run starts is watched too, on any framework

    def _wire(self) -> None:
        given = self._given
        settings = Settings.load(**given)
        plugins = [*built_in(settings, given["on_incident"]), *given["plugins"]]
        engine = Engine(settings, _detectors(), plugins, owner=self, clock=given["clock"])
        self.settings, self.engine, self.clock = settings, engine, engine.clock
        pings_now = settings.ping_url and engine.pings_when_idle  # it is idle before its first run
        if pings_now or (NO_LATE_THREADS and engine.threaded and not is_worker()):
            engine.start()

    def follow_variables(self) -> Self:
        """Read the variables again at the first run, since a program may load `.env` after this."""
        self._follows_variables = not self._has_run
        return self

    def run(
        self, name: str, *, id: str | None = None, ids: Mapping[str, object] | None = None
    ) -> Run:
        """A run, to use in a `with`. Processes that share a store share the runs of equal `id`.

        `ids`, such as a ticket's number, are shown on its incidents, and find it in the commands.
        """
        if not self._has_run:
            self._before_first_run()
        run = Run(self.engine, name, self.settings.run_id if id is None else str(id))
        if ids:
            run.ids = chosen(ids, None, ())
        return run

    def _before_first_run(self) -> None:
        with self._first_run, setting_up():
            if self._follows_variables and not self._has_run and variables() != self._variables:
                former = self.engine
                try:
                    self._wire()
                except SettingError as error:
                    warn_once(f"{error}; going on with the settings that the program started with")
                else:
                    former.close(timeout=1.0)
            self._has_run = True

    def cancel(self, run_id: str) -> bool:
        """Stop a run and all inside it; its caller gets a `StallError`. False if it isn't open."""
        return self.engine.cancel(str(run_id))

    def health(self) -> Health:
        """For a liveness probe: false if the watchdog is stuck, or the process beyond its help."""
        return health_of(self.engine)

    def look(self) -> None:
        """Look at the runs that are due. Only a watchdog with a `clock` of its own needs this."""
        self.engine.look()

    def flush(self, timeout: float = 10.0) -> bool:
        """Wait until what has been found so far is delivered. False if the time ran out."""
        return self.engine.flush(timeout)

    def close(self, timeout: float = 10.0) -> None:
        """Flush, and let go of threads, connections and changes to the process until the next run.

        Called at exit.
        """
        self.engine.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _detectors() -> dict[Detector, str]:
    """What can be proved comes first, so that the timer only gets what is left."""
    return {
        deadlock.detect: "the detector of declared deadlocks",
        inferred.InferredDeadlocks().detect: "the detector of deadlocks in stacks",
        stranded.Stranded().detect: "the detector of waits that nothing can end",
        livelock.Livelocks().detect: "the detector of loops",
        runaway.detect: "the caps",
        dead_end.DeadEnds().detect: "the detector of dead ends",
        unanswered.detect: "the limit on waits for a person",
        stall.detect: "the stall timer",
        exit_hang.ExitHang().detect: "the detector of exit hangs",
    }


def built_in(
    settings: Settings, on_incident: Callable[[Incident], object] | None
) -> Iterator[object]:
    """The plugins that these settings ask for. One that isn't asked for isn't imported."""
    yield logger.Logger()
    if on_incident is not None:
        yield callback.Callback(on_incident)
    if settings.incident_log:
        yield jsonl.IncidentLog(settings.incident_log)
    yield from channels.plugins(settings)
    yield from (http, mcp)
    if settings.store:
        from stallwatch.store.plugin import SharedState

        yield SharedState(settings.store)


default.make = lambda: Watchdog().follow_variables()


def default_watchdog() -> Watchdog:
    """The process's own watchdog, set up from the environment when it is first needed."""
    return cast(Watchdog, default.get())


def install(watchdog: Watchdog | None = None) -> Watchdog:
    """Watch every graph, crew, flow, runtime and team from now on, and return the watchdog.

    A given watchdog becomes the process's default.
    """
    if watchdog is not None and not isinstance(watchdog, Watchdog):
        raise TypeError(f"expected a stallwatch.Watchdog, got {type(watchdog).__name__}")
    default.watchdog = watchdog = (watchdog or default_watchdog()).follow_variables()
    on_import("install")
    return watchdog
