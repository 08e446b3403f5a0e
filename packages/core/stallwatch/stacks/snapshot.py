"""All threads and tasks at one look, read lazily, and linked by who waits for whom."""

from __future__ import annotations

import asyncio
import gc
import threading
import time
from collections.abc import Callable, Iterable
from contextvars import Context
from types import FrameType
from typing import Any

from stallwatch.cpython.frames import function_of, is_a, local, stack_of, top_frames
from stallwatch.model.guard import described, log
from stallwatch.model.lazy import lazy
from stallwatch.stacks import deaths, futures, locks, tasks
from stallwatch.stacks.blocks import Actor, Block, Sighting
from stallwatch.stacks.children import kernel_block
from stallwatch.stacks.source import mentions
from stallwatch.stacks.threads import LOOP_CALLBACK, RLOCK, cpu_time, native_id, read_thread
from stallwatch.tracking.steps import CURRENT, Run, Step

SECOND_GLANCE = 0.05


def actor_of(step: Step) -> Actor | None:
    return step.task or step.thread


class Snapshot:
    def __init__(self, runs: Callable[[], Iterable[Run]]) -> None:
        self._runs = runs
        self._seen: dict[Actor, Sighting] = {}
        self._blockers: dict[object, Actor | None] = {}
        self._dead: dict[int, str | None] = {}
        self._holders: dict[str, dict[int, list[Actor]]] = {}

    def look(self, actor: Actor) -> Sighting:
        """Never fails: what can't be read is blocked on `unknown`."""
        if actor not in self._seen:
            self._seen[actor] = sighting = Sighting(actor)
            try:
                self._read(sighting)
            except Exception as error:
                # The program goes on while it is read, so now and then something has just gone.
                log.debug("stallwatch: could not read a stack: %s", described(error))
                sighting.block = Block()
        return self._seen[actor]

    def _read(self, sighting: Sighting) -> None:
        actor: Any = sighting.actor
        if type(actor) is int:
            self._read_thread(sighting, actor)
        elif is_a(actor, asyncio.Task):
            self._read_task(sighting, actor)
        elif not actor.done():
            sighting.block = self._read_future(actor)
        if sighting.block.kind == "lock":
            sighting.block.on = self._holders_of(sighting)
            sighting.block.any, sighting.block.relation = True, "holds"

    def _read_thread(self, sighting: Sighting, ident: int) -> None:
        if frames := self.stacks.get(ident):
            sighting.frames, sighting.thread = frames, ident
            sighting.spot = (frames[-1], frames[-1].f_lasti, cpu_time(ident))
            sighting.block = block = read_thread(frames)
            if block.kind in ("unknown", "subprocess") and block.wake is None:
                sighting.block = kernel_block(native_id(ident)) or block

    def _read_task(self, sighting: Sighting, task: asyncio.Task[Any]) -> None:
        loop = task.get_loop()
        if asyncio.current_task(loop) is task and (ident := self._thread_of(loop, task)):
            self._read_thread(sighting, ident)
            return
        coroutines = list(tasks.coroutines_of(task))
        sighting.frames = tasks.frames_of(coroutines)
        sighting.spot = getattr(task, "_fut_waiter", None)
        sighting.block = tasks.read_task(task, coroutines, sighting.frames)

    def _read_future(self, future: Any) -> Block:
        if (step := self._completing.get(id(future))) and (actor := actor_of(step)):
            return Block("agent", "waits for a reply", on=[actor], relation="shared")
        if block := futures.read_future(future):
            return block
        if not is_a(future, asyncio.Future):
            if block := self.pools.read(future):
                return block
            for loop in self._loops:
                if futures.is_scheduled_on(future, loop) and (blocker := self.blocker_of(loop)):
                    what = "waits on a coroutine that a blocked event loop has yet to start"
                    return Block("future", what, on=[blocker], relation="freezes")
        return Block()

    @lazy
    def stacks(self) -> dict[int, list[FrameType]]:
        tops = top_frames()
        return {
            ident: stack_of(top) for ident, top in tops.items() if ident != threading.get_ident()
        }

    @lazy
    def pools(self) -> futures.Pools:
        return futures.Pools(self.stacks)

    @lazy
    def _steps(self) -> list[Step]:
        return [step for run in self._runs() for step in list(run.steps)]

    @lazy
    def _completing(self) -> dict[int, Step]:
        calls = ((step.origin, step) for step in self._steps)
        return {id(call.future): step for call, step in calls if call and call.future is not None}

    @lazy
    def _loops(self) -> set[Any]:
        """The loops that have a step, and those that run on a thread of their own."""
        loops = {task.get_loop() for step in self._steps if (task := step.task)}
        for frames in self.stacks.values():
            running = (f for f in frames if f.f_code.co_qualname == "BaseEventLoop.run_forever")
            loops.update(local(frame, "self") for frame in running)
        return loops

    def _thread_of(self, loop: Any, task: Any) -> int | None:
        if ident := getattr(loop, "_thread_id", None):
            return int(ident)
        first = getattr(task.get_coro(), "cr_frame", None) if task else None  # uvloop doesn't say
        return next((ident for ident, frames in self.stacks.items() if first in frames), None)

    def blocker_of(self, loop: Any) -> Actor | None:
        """The task or callback that keeps an event loop from doing anything else."""
        if loop not in self._blockers:
            task = asyncio.current_task(loop)
            ident = self._thread_of(loop, task)
            frames = self.stacks.get(ident or 0, [])
            busy = [frame for frame in frames if function_of(frame) == LOOP_CALLBACK][-1:]
            busy = busy or ([task.get_coro().cr_frame] if task and frames else [])  # type: ignore[union-attr]
            still = busy and busy[0] in stack_of(self._later[0].get(ident or 0))
            self._blockers[loop] = (task or ident) if still else None
        return self._blockers[loop]

    def runs_frozen_by(self, ident: int) -> list[Run]:
        """The runs with a step on an event loop that this thread is blocking."""
        loops = (
            loop
            for loop in self._loops
            if self._thread_of(loop, asyncio.current_task(loop)) == ident
        )
        if not any(map(self.blocker_of, loops)):
            return []
        return list(dict.fromkeys(s.run for s in self._steps if s.task and s.thread == ident))

    @lazy
    def _later(self) -> tuple[dict[int, FrameType], dict[int, float]]:
        """The threads a moment on, and the CPU time that each has used meanwhile."""
        before = {ident: cpu_time(ident) for ident in self.stacks}
        time.sleep(SECOND_GLANCE)
        used = {i: (cpu_time(i) or then) - then for i, then in before.items() if then is not None}
        return top_frames(), used

    def is_computing(self, sighting: Sighting) -> bool:
        tops, used = self._later
        if sighting.thread in used:
            return used[sighting.thread] > 0
        top: Any = tops.get(sighting.thread or 0)
        return top is not None and sighting.spot != (top, top.f_lasti, None)

    def block_of(self, actor: Actor) -> Block:
        """What holds an actor up first. For a task that may be its loop, whatever it awaits."""
        sighting = self.look(actor)
        if sighting.thread is None and is_a(actor, asyncio.Task) and not actor.done():
            blocker = self.blocker_of(actor.get_loop())
            if blocker is not None and blocker is not actor:
                return Block(
                    "unknown",
                    "can't run, as its event loop is blocked",
                    on=[blocker],
                    relation="freezes",
                )
        return sighting.block

    def _holders_of(self, sighting: Sighting) -> list[Actor]:
        lock = sighting.block.subject
        if type(lock) is RLOCK:
            owner = locks.owner_of(lock)
            return [self._actor_on(owner)] if owner and owner != sighting.thread else []
        names = (f.f_code.co_filename for f in reversed(sighting.frames))
        file = next((n for n in names if not n.endswith(("locks.py", "threading.py"))), "")
        if file not in self._holders:
            self._holders[file] = self._index_holders(file)
        holders = self._holders[file].get(id(lock), [])
        if "semaphore" not in sighting.block.what:
            return holders if len(holders) == 1 else []
        # A permit that is released by hand, in a callback say, has no holder that can be seen.
        own = [frame for frame in sighting.frames if frame.f_code.co_filename == file]
        return [] if not own or mentions(own[-1], ".release") else holders

    def _index_holders(self, file: str) -> dict[int, list[Actor]]:
        actors: dict[Actor, tuple[list[FrameType], list[Any]]] = {}
        for loop in self._loops:
            for task in asyncio.all_tasks(loop):
                coroutines = list(tasks.coroutines_of(task))
                actors[task] = tasks.frames_of(coroutines), coroutines
        for ident, frames in self.stacks.items():
            actors[self._actor_on(ident)] = frames, []
        index: dict[int, list[Actor]] = {}
        for actor, (frames, coroutines) in actors.items():
            for key in {id(lock) for lock in locks.locks_of(frames, coroutines, {file})}:
                index.setdefault(key, []).append(actor)
        return index

    def _actor_on(self, ident: int) -> Actor:
        """The task that a thread is running, or else the thread."""
        for loop in self._loops:
            if (task := asyncio.current_task(loop)) and self._thread_of(loop, task) == ident:
                return task
        return ident

    @lazy
    def _steps_by_thread(self) -> dict[Actor, Step]:
        on_threads = (s for s in self._steps if s.task is None and s.thread and not s.parked)
        return {step.thread: step for step in on_threads}  # the innermost opened last

    def step_of(self, actor: Actor) -> Step | None:
        """The open step that a thread or task works for."""
        context: Context | None = None
        if type(actor) is int:
            if step := self._steps_by_thread.get(actor):
                return step
            context = job.context if (job := self.pools.jobs.get(actor)) else None
        elif is_a(actor, asyncio.Task):
            context = next((c for c in gc.get_referents(actor) if type(c) is Context), None)
        step = context.get(CURRENT) if context else None
        return None if step is None or step.closed else step

    def dead_producer(self, subject: object, frames: list[FrameType]) -> str | None:
        if id(subject) not in self._dead:
            self._dead[id(subject)] = deaths.dead_producer(subject, frames)
        return self._dead[id(subject)]

    def is_timed(self, actor: Actor) -> bool:
        """Whether a timeout inside a step will end this task's wait, its own or an awaiter's."""
        return actor in self._timed

    @lazy
    def _timed(self) -> set[Actor]:
        pending: list[Actor] = []
        for loop in self._loops:
            pending += tasks.timed_tasks(loop)
            suspended = (self.look(task) for task in asyncio.all_tasks(loop))
            pending += [
                each.actor for each in suspended if each.thread is None and each.block.timed
            ]
        timed: set[Actor] = set()
        for actor in pending:
            if actor not in timed and is_a(actor, asyncio.Future):  # a thread can't be cancelled
                timed.add(actor)
                if (block := self.look(actor).block).relation == "works":
                    pending += block.on
        return timed
