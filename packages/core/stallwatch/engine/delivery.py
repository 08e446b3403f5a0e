"""Carries incidents to plugins. Each has a thread and a queue, so a slow one delays no other."""

from __future__ import annotations

import threading
import time
import weakref
from queue import SimpleQueue
from typing import TYPE_CHECKING

from stallwatch.engine.plugins import Plugins, call_one, name_of
from stallwatch.model.guard import log, warn_once

if TYPE_CHECKING:
    import pluggy

    from stallwatch.model.incident import Incident

MAX_QUEUED = 100_000


class _Lane:
    def __init__(self, plugin: object, hooks: dict[str, pluggy.HookImpl]) -> None:
        self.name, self.hooks = name_of(plugin), hooks
        self.queue: SimpleQueue[Incident | tuple[float, threading.Event] | None] = SimpleQueue()
        self.dropped = 0
        self.thread = threading.Thread(
            target=self._run, name=f"stallwatch-{self.name}", daemon=True
        )
        self.thread.start()

    def send(self, incident: Incident) -> None:
        if self.queue.qsize() < MAX_QUEUED:
            self.queue.put(incident)
        else:
            self.dropped += 1
            warn_once(f"{self.name} is {MAX_QUEUED} incidents behind; it gets no more for now")

    def _run(self) -> None:
        while (item := self.queue.get()) is not None:
            if isinstance(item, tuple):
                deadline, done = item
                if hook := self.hooks.get("stallwatch_flush"):
                    call_one(hook, timeout=max(deadline - time.monotonic(), 0.0))
                done.set()
            elif hook := self.hooks.get("stallwatch_incident"):
                call_one(hook, incident=item)
            if self.dropped and self.queue.empty():
                log.warning("stallwatch: %s missed %d incidents", self.name, self.dropped)
                self.dropped = 0


class Delivery:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._lanes: list[_Lane] = []
        weakref.finalize(self, _stop, self._lanes).atexit = False

    def start(self) -> None:
        # Now rather than at the first incident: Python 3.12 starts no thread once main has ended.
        by_plugin: dict[int, dict[str, pluggy.HookImpl]] = {}
        for name in ("stallwatch_incident", "stallwatch_flush"):
            for hook in self._plugins.implementing(name):
                by_plugin.setdefault(id(hook.plugin), {})[name] = hook
        for hooks in by_plugin.values():
            self._lanes.append(_Lane(next(iter(hooks.values())).plugin, hooks))

    def send(self, incident: Incident) -> None:
        for lane in self._lanes:
            lane.send(incident)

    def flush(self, deadline: float) -> bool:
        marks = []
        for lane in self._lanes:
            if lane.thread is not threading.current_thread():
                marks.append(threading.Event())
                lane.queue.put((deadline, marks[-1]))
        return all(mark.wait(max(deadline - time.monotonic(), 0.0)) for mark in marks)

    def stop(self) -> None:
        _stop(self._lanes)


def _stop(lanes: list[_Lane]) -> None:
    while lanes:
        lanes.pop().queue.put(None)
