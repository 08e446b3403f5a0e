"""Declares what a worker's handlers are stuck behind: a request, or another handler's lock.

Only declared waits cross processes, and nobody declares a lock. So the stacks are read here, on
the worker's loop, where no task moves meanwhile and the waits of one reading held all at once.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from stallwatch import Step
from stallwatch.adapter import Wait, guarded
from stallwatch_autogen.letters import Handler, Post

if TYPE_CHECKING:
    from stallwatch.stacks.snapshot import Snapshot
    from stallwatch_autogen.workers import Request

EVERY = 0.3
SHARE_OF_CPU = 0.01  # past it, readings get rarer


class Survey:
    def __init__(self, post: Post) -> None:
        self._post = post
        self.requests: set[Request] = set()
        self._waits: dict[tuple[Step, str], Wait] = {}
        self._locked_out: set[tuple[Step, str]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None  # while a reading is due on it

    @staticmethod
    def of(post: Post) -> Survey:
        survey: Survey = post.survey or Survey(post)
        post.survey = survey
        return survey

    def begin(self, pause: float = EVERY) -> None:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop = loop
            loop.call_later(pause, self._read, context=Context())

    def _read(self) -> None:
        began = time.thread_time()
        with guarded("reading what handlers wait for"):
            for request in self.requests:
                request.note_if_taken()
            self._declare(dict(self._edges()))
        self._loop = None
        if self.requests or self._post.handlers:
            self.begin(max(EVERY, (time.thread_time() - began) / SHARE_OF_CPU))

    def _edges(self) -> Iterator[tuple[tuple[Step, str], str]]:
        from stallwatch.stacks.snapshot import Snapshot

        handlers = [
            each
            for each in self._post.handlers
            if each.run.elsewhere and each.order is None and each.task is not None
        ]
        stacks = Snapshot(lambda: {each.run for each in handlers})
        replies = {request.future: request.step_name for request in self.requests}
        for handler in handlers:
            for name in _awaited(handler, stacks, replies):
                yield (handler, name), stacks.look(handler.task).block.kind

    def _declare(self, edges: dict[tuple[Step, str], str]) -> None:
        for edge in self._waits.keys() - edges:
            self._waits.pop(edge).__exit__()
            if edge in self._locked_out:
                self._locked_out.remove(edge)
                edge[0].run.hints.pop(edge[0], None)
        for step, name in edges.keys() - self._waits.keys():
            wait = Wait(step, (name,), any=False, timed=False)
            wait.__enter__()
            self._waits[step, name] = wait
            if edges[step, name] == "lock":
                self._locked_out.add((step, name))
                step.run.hints[step] = partial(_behind_lock, name)


def _behind_lock(holder: str) -> tuple[str, str]:
    return f"waits for a lock held by {holder}", "release the lock before waiting on another worker"


def _awaited(handler: Step, stacks: Snapshot, replies: dict[Any, str]) -> Iterator[str]:
    """The steps of its run that a handler can't go on without."""
    actors: list[Any] = [handler.task]
    seen = set(actors)
    for actor in actors:
        if actor in replies:
            yield replies[actor]
            continue
        step = stacks.step_of(actor)
        if step is not None and handler not in step.lineage():
            owner = next((each for each in step.lineage() if isinstance(each, Handler)), None)
            if owner is not None and owner.run is handler.run and owner.name != owner.agent:
                yield owner.name
            continue
        block = stacks.look(actor).block
        has_way_out = block.timed or (block.any and len(block.on) > 1)
        if block.on and not has_way_out and not stacks.is_timed(actor):
            actors += (each for each in block.on if each not in seen)
            seen.update(block.on)
