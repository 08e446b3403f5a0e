"""`store`: joins a watchdog to its publisher, anew in each forked child."""

from __future__ import annotations

from collections.abc import Iterable

from stallwatch.detectors.scene import Scene, Verdict
from stallwatch.engine.engine import Engine
from stallwatch.engine.hooks import hookimpl
from stallwatch.model.incident import Incident
from stallwatch.store.publisher import Publisher
from stallwatch.store.stack_waits import StackWaits
from stallwatch.store.urls import open_store


class SharedState:
    def __init__(self, url: str) -> None:
        self._store = open_store(url)
        self._stack_waits = StackWaits()
        self.publisher: Publisher | None = None

    @hookimpl
    def stallwatch_start(self, engine: Engine) -> None:
        self.publisher = publisher = Publisher(self._store.again(), engine)
        if engine.threaded:
            publisher.start(engine)
            engine.on_release = publisher.note_release
        elif publisher.history is not None:
            publisher.history.exchange()

    @hookimpl
    def stallwatch_first_run(self) -> None:
        if self.publisher is not None:
            self.publisher.sign_on()

    @hookimpl
    def stallwatch_detect(self, scene: Scene) -> Iterable[Verdict]:
        if self.publisher is None:
            return ()
        self.publisher.note_look(scene.runs)
        return [*self._stack_waits.update(scene), *self.publisher.deadlocks.take()]

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        if self.publisher is not None:
            self.publisher.member.note(incident)

    @hookimpl
    def stallwatch_stop(self) -> None:
        if self.publisher is not None:
            self.publisher.stop()
