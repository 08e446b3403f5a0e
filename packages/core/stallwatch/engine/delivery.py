"""Carries incidents to plugins. Each has a thread and a queue, so a slow one delays no other."""

from __future__ import annotations

from collections import deque
from functools import partial
from math import inf

import pluggy

from stallwatch.cpython.threads import monotonic, with_programs_signals
from stallwatch.engine.plugins import Plugins, call_one, name_of
from stallwatch.engine.workers import Occasion, Worker
from stallwatch.model.guard import log, warn_once
from stallwatch.model.incident import Incident

MAX_QUEUED = 100_000


class _Queue:
    """The incidents that one plugin has yet to get."""

    def __init__(self, owner: object, plugin: object, hooks: dict[str, pluggy.HookImpl]) -> None:
        self._name, self._hooks = name_of(plugin), hooks
        self._incidents: deque[Incident] = deque()  # the first is the one being delivered
        self._dropped = 0
        self.flush_by = -inf
        self.worker = Worker(self._name, owner, self._deliver).start()

    def send(self, incident: Incident) -> None:
        if len(self._incidents) <= MAX_QUEUED:
            self._incidents.append(incident)
            self.worker.wake()
        else:
            self._dropped += 1
            warn_once(f"{self._name} is {MAX_QUEUED} incidents behind; it gets no more for now")

    def _deliver(self, occasion: Occasion) -> float:
        for _ in range(len(self._incidents)):
            if hook := self._hooks.get("stallwatch_incident"):
                with_programs_signals(partial(call_one, hook, incident=self._incidents[0]))
            if not self.worker.is_current:
                return inf
            self._incidents.popleft()
        if self._dropped and not self._incidents:
            log.warning("stallwatch: %s missed %d incidents", self._name, self._dropped)
            self._dropped = 0
        if occasion == "flush" and (hook := self._hooks.get("stallwatch_flush")):
            call_one(hook, timeout=max(self.flush_by - monotonic(), 0.0))
        return inf


class Delivery:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._queues: list[_Queue] = []

    def start(self) -> None:
        # Now rather than at the first incident: Python 3.12 starts no thread once main has ended.
        by_plugin: dict[int, dict[str, pluggy.HookImpl]] = {}
        for name in ("stallwatch_incident", "stallwatch_flush"):
            for hook in self._plugins.implementing(name):
                by_plugin.setdefault(id(hook.plugin), {})[name] = hook
        for hooks in by_plugin.values():
            self._queues.append(_Queue(self, next(iter(hooks.values())).plugin, hooks))

    def send(self, incident: Incident) -> None:
        for queue in self._queues:
            queue.send(incident)

    def flush(self, deadline: float) -> bool:
        asked = []
        for queue in self._queues:
            if not queue.worker.is_current:  # a hook that flushes can't wait for itself
                queue.flush_by = deadline
                asked.append((queue.worker, queue.worker.ask("flush")))
        return all(each.has_thread and done.wait(deadline - monotonic()) for each, done in asked)

    def stop(self) -> None:
        while self._queues:
            self._queues.pop().worker.ask("stop")
