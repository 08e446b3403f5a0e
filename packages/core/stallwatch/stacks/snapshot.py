"""All threads and tasks at one look, read when asked for, and linked by who waits for whom.

The program runs on meanwhile, so frames are held only for the actors that were asked about.
"""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from math import inf
from time import thread_time
from types import FrameType
from typing import Any, NamedTuple, cast

from stallwatch.cpython import coroutines, executors
from stallwatch.cpython.frames import (
    function_of,
    note_application,
    package_of,
    stack_of,
    top_frames,
)
from stallwatch.cpython.threads import monotonic, sleep
from stallwatch.cpython.variables import is_a, local, type_name
from stallwatch.cpython.workers import owner_of
from stallwatch.model.guard import described, log
from stallwatch.model.lazy import lazy
from stallwatch.stacks import deaths, futures, locks, tasks, timers
from stallwatch.stacks.blocks import Actor, Block, Reason, Sighting
from stallwatch.stacks.system import System, cpu_time, is_runnable
from stallwatch.stacks.threads import LOOP_CALLBACK, RLOCK, read_thread
from stallwatch.tracking.steps import CURRENT, Run, Step

SECOND_GLANCE = 0.05
COMPUTING = 0.001  # seconds of CPU time in a glance; a thread that only polls uses less
CHAIN_LINK = 0.001  # more CPU time for each holder that waits too: healthy chains are short
PER_THREAD = 0.0002  # and for each thread that is searched: unlike tasks, they are never many
MAX_SEARCH = 0.1  # seconds of CPU time for one search of all tasks or timers
MANY_THREADS, SAME_MOMENT = 100, 0.005


def actor_of(step: Step) -> Actor | None:
    greenlet = step.greenlet and step.greenlet()
    if step.task is None and greenlet is not None and greenlet.gr_frame:
        return cast(Actor, greenlet)  # switched out, so its thread shows another's stack
    return step.task or step.thread


def _computing_within(seconds: float) -> set[int]:
    """Where there is no clock to read, a thread that has moved is taken to compute."""

    def places() -> dict[int, tuple[float | None, int, int]]:
        return {n: (cpu_time(n), id(top), top.f_lasti) for n, top in top_frames().items()}

    before = places()
    sleep(seconds)
    moved = ((n, before[n][0], now[0]) for n, now in places().items() if before.get(n, now) != now)
    return {n for n, then, now in moved if then is None or now is None or now - then >= COMPUTING}


def _can_hold(actor: object) -> bool:
    return type(actor) is int or is_a(actor, asyncio.Task)


def _is_running(task: asyncio.Task[Any]) -> bool:
    return asyncio.current_task(task.get_loop()) is task


class _Search(NamedTuple):
    """For locks' holders. It goes only as far as it must, and on from there for the next lock."""

    queue: deque[Actor]
    done: set[object]  # actors that were searched, runs that were queued, and None once all were
    holders: dict[int, list[Actor]]  # by the lock's id


class _Glance(NamedTuple):
    """What has changed in `SECOND_GLANCE`."""

    computing: set[int]
    blocked_loops: dict[Any, Actor]  # each with the task or thread that has held it all along


class Snapshot:
    """A `brief` one is for steps that may well be healthy. It finds who waits for whom and no more:
    it keeps no frames, asks the system nothing and never sleeps.
    """

    def __init__(self, runs: Callable[[], Iterable[Run]], *, brief: bool = False) -> None:
        self._runs, self._brief, self._deadline = runs, brief, inf
        self._seen: dict[Actor, Sighting] = {}
        self._dead: dict[int, deaths.Death | None] = {}
        self._searches: dict[str, _Search] = {}  # by the package that takes the lock
        self._holding: set[Actor] = set()  # a lock that somebody waits for
        self._blockers: dict[Any, Actor | None] = {}
        self._system = System()
        self._tops: dict[int, FrameType] = {}
        self._tops_until = -inf

    def allow(self, seconds: float) -> None:
        """After so much CPU time from now, what is still unread counts as waiting for nobody."""
        self._deadline = thread_time() + seconds
        self._tops, self._tops_until = {}, -inf

    def _top_of(self, thread: int | None) -> FrameType | None:
        """Python gives all threads' frames or none. With many threads one answer has to serve
        for a moment, or reading them all would take quadratic time."""
        tops = self._tops
        if monotonic() > self._tops_until or thread not in tops:
            tops = top_frames()
            if len(tops) > MANY_THREADS:
                self._tops, self._tops_until = tops, monotonic() + SAME_MOMENT
        return tops.get(thread or 0)

    @property
    def is_spent(self) -> bool:
        return self._deadline < inf and thread_time() > self._deadline

    def look(self, actor: Actor) -> Sighting:
        """Never fails: what can't be read is blocked on `unknown`."""
        if (sighting := self._seen.get(actor)) is not None:
            return sighting
        if self.is_spent:
            return Sighting(actor)
        self._seen[actor] = sighting = Sighting(actor)
        try:
            self._read(sighting)
        except Exception as error:
            # The program goes on while it is read, so now and then something has just gone.
            log.debug("stallwatch: could not read a stack: %s", described(error))
            sighting.block = Block()
        if self._brief:
            sighting.frames = []
        return sighting

    def _read(self, sighting: Sighting) -> None:
        actor: Any = sighting.actor
        if type(actor) is int:
            self._read_frames(sighting, self._top_of(actor), actor)
        elif is_a(actor, asyncio.Task):
            self._read_task(sighting, actor)
        elif hasattr(type(actor), "gr_frame"):
            self._read_frames(sighting, actor.gr_frame, None)
        elif not executors.is_done(actor):
            sighting.block = self._read_future(actor)
        block = sighting.block
        if block.reason in (Reason.LOCK, Reason.SEMAPHORE) and block.subject is not None:
            block.on, block.any, block.relation = self._holders_of(sighting), True, "holds"
            if block.on and actor in self._holding:
                self._deadline += CHAIN_LINK
            self._holding.update(block.on)
        if not self._brief:
            self._system.complete(block, sighting.thread)

    def _read_frames(self, sighting: Sighting, top: FrameType | None, thread: int | None) -> None:
        if top is not None:
            sighting.frames, sighting.thread = stack_of(top), thread
            sighting.position = (id(top), top.f_lasti, thread and cpu_time(thread))
            note_application(sighting.frames)
            sighting.block = read_thread(sighting.frames)

    def _read_task(self, sighting: Sighting, task: asyncio.Task[Any]) -> None:
        loop = task.get_loop()
        if _is_running(task) and (thread := self._thread_of(loop)):
            self._read_frames(sighting, self._top_of(thread), thread)
            return
        waiter, suspended = coroutines.awaited_by(task), coroutines.coroutines_of(task)
        sighting.frames = coroutines.frames_of(suspended)
        sighting.position = waiter and weakref.ref(waiter)  # a new future may have the old one's id
        note_application(sighting.frames)
        sighting.block = tasks.read_task(waiter, suspended, sighting.frames)

    def _read_future(self, future: Any) -> Block:
        if (step := self._completing.get(id(future))) and (actor := actor_of(step)):
            return Block(Reason.REPLY, on=[actor], relation="shared")
        if block := futures.read_future(future) or self.pools.read(future):
            return block
        if not is_a(future, asyncio.Future):
            for loop in self._loops:
                if coroutines.is_about_to_start(future, loop) and (by := self.blocker_of(loop)):
                    return Block(Reason.UNSTARTED, on=[by], relation="freezes")
        return Block()

    def block_of(self, actor: Actor) -> Block:
        """What holds an actor up first. For a task that may be its loop, whatever it awaits."""
        sighting = self.look(actor)
        if sighting.thread is None and is_a(actor, asyncio.Task) and not actor.done():
            blocker = self.blocker_of(actor.get_loop())
            if blocker is not None and blocker is not actor:
                return Block(Reason.BLOCKED_LOOP, on=[blocker], relation="freezes")
        return sighting.block

    # Who is there

    def _stacks(self) -> Iterator[tuple[int, list[FrameType]]]:
        tops = top_frames()
        while tops:
            thread, top = tops.popitem()
            yield thread, stack_of(top)

    @lazy
    def pools(self) -> futures.Pools:
        return futures.Pools(self._stacks())

    @lazy
    def _steps(self) -> list[Step]:
        return [step for run in self._runs() for step in list(run.steps)]

    @lazy
    def has_declared_waits(self) -> bool:
        return any(run.waits for run in self._runs())

    @lazy
    def _completing(self) -> dict[int, Step]:
        calls = ((step.origin, step) for step in self._steps)
        return {id(call.future): step for call, step in calls if call and call.future is not None}

    @lazy
    def _steps_by_actor(self) -> dict[Actor, Step]:
        outside_tasks = (s for s in self._steps if s.task is None and s.thread and not s.parked)
        return {actor_of(step): step for step in outside_tasks}  # the innermost opened last

    def step_of(self, actor: Actor) -> Step | None:
        """The open step that a thread or task works for."""
        step = self._steps_by_actor.get(actor) if not is_a(actor, asyncio.Future) else None
        step = step or self.last_step_of(actor)
        return None if step is None or step.closed else step

    def last_step_of(self, actor: Actor) -> Step | None:
        """The step in the context of a task or a pool's job. It may have closed since."""
        context: Context | None = None
        if type(actor) is int:
            context = job.context if (job := self.pools.jobs.get(actor)) else None
        elif is_a(actor, asyncio.Task):
            context = coroutines.context_of(actor)
        return context.get(CURRENT) if context else None

    # Event loops

    @lazy
    def _loops(self) -> dict[Any, int | None]:
        """The loops that have a step, and those that run on a thread, each with its thread."""
        loops = {task.get_loop(): step.thread for step in self._steps if (task := step.task)}
        for thread, frames in self._stacks():
            running = (f for f in frames if f.f_code.co_qualname == "BaseEventLoop.run_forever")
            loops.update((local(frame, "self"), thread) for frame in running)
        return loops

    def _thread_of(self, loop: Any) -> int | None:
        return coroutines.thread_of(loop) or self._loops.get(loop)

    def _actor_on(self, thread: int) -> Actor:
        """The task that a thread is running, or else the thread."""
        loops = (loop for loop, its_thread in self._loops.items() if its_thread == thread)
        return next(filter(None, map(asyncio.current_task, loops)), thread)

    def _busy_with(self, loop: Any) -> tuple[Actor, FrameType] | None:
        """The task or callback that a loop is running now, and the frame that lasts as long."""
        task, thread = asyncio.current_task(loop), self._thread_of(loop)
        frames = stack_of(top_frames().get(thread or 0))
        callbacks = [frame for frame in frames if function_of(frame) == LOOP_CALLBACK]
        if callbacks or (task and frames):  # uvloop calls a task with no frame of its own
            return task or thread, (callbacks or frames)[-1]
        return None

    def blocker_of(self, loop: Any) -> Actor | None:
        """The task or callback that keeps an event loop from doing anything else."""
        if loop not in self._blockers:
            self._blockers[loop] = None
            actor = (self._busy_with(loop) or [None])[0]
            if actor is not None and not self._brief:
                self._blockers[loop] = self._glance.blocked_loops.get(loop)
            elif actor is not None and self.look(actor).block.on:
                self._blockers[loop] = actor  # as a suspect, for a later snapshot to confirm
        return self._blockers[loop]

    def runs_frozen_by(self, thread: int) -> list[Run]:
        """The runs with a step on an event loop that this thread is blocking."""
        if not any(self.blocker_of(loop) for loop, its in self._loops.items() if its == thread):
            return []
        return list(dict.fromkeys(s.run for s in self._steps if s.task and s.thread == thread))

    @lazy
    def _glance(self) -> _Glance:
        busy = {loop: self._busy_with(loop) for loop in self._loops}
        computing = _computing_within(SECOND_GLANCE)
        still = {loop: was[0] for loop, was in busy.items() if was and self._busy_with(loop) == was}
        return _Glance(computing, still)

    @lazy
    def _computing_when_let(self) -> set[int]:
        return _computing_within(4 * SECOND_GLANCE)

    def is_computing(self, thread: int) -> bool:
        """By its CPU clock. On a crowded machine it may have waited for a core at first."""
        if thread in self._glance.computing:
            return True
        return is_runnable(thread) and thread in self._computing_when_let

    # Searches of all tasks. One that runs out of time proves nothing.

    def _search_deadline(self) -> float:
        return min(self._deadline, thread_time() + MAX_SEARCH)

    def _holders_of(self, sighting: Sighting) -> list[Actor]:
        lock, taker = sighting.block.subject, locks.taker_in(sighting.frames)
        if type_name(lock) == RLOCK:
            owner = owner_of(lock)
            return [self._actor_on(owner)] if owner and owner != sighting.thread else []
        if taker is None or not _can_hold(sighting.actor):
            return []
        permits = 1 if sighting.block.reason is Reason.LOCK else locks.permits_of(lock, taker)
        if permits is None:
            return []
        search = self._searches.setdefault(package_of(taker), _Search(deque(), set(), {}))
        holders = search.holders.setdefault(id(lock), [])
        if len(holders) < permits:
            self._queue_likely_holders(search, sighting.actor)
        deadline = self._search_deadline()
        while len(holders) < permits and thread_time() < deadline:
            if not search.queue and not self._queue_everybody(search):
                break
            if (actor := search.queue.popleft()) not in search.done:
                search.done.add(actor)
                if type(actor) is int:
                    deadline, self._deadline = deadline + PER_THREAD, self._deadline + PER_THREAD
                for held in locks.locks_of(*self._stack_of(actor), package_of(taker)):
                    search.holders.setdefault(id(held), []).append(actor)
        return list(dict.fromkeys(holders)) if len(holders) == permits else []

    def _queue_likely_holders(self, search: _Search, waiter: Actor) -> None:
        """Itself, those that were read before it, and the others of its run."""
        if not search.done:
            search.queue.extend(actor for actor in self._seen if _can_hold(actor))
        if (step := self.step_of(waiter)) and step.run not in search.done:
            search.done.add(step.run)
            for actor in filter(_can_hold, map(actor_of, list(step.run.steps))):
                search.queue.append(self._actor_on(actor) if type(actor) is int else actor)
                if is_a(actor, asyncio.Task) and _can_hold(child := coroutines.awaited_by(actor)):
                    search.queue.append(child)
        search.queue.appendleft(waiter)

    def _queue_everybody(self, search: _Search) -> bool:
        if None not in search.done:
            search.done.add(None)
            search.queue.extend(map(self._actor_on, top_frames()))
            for loop in self._loops:
                search.queue.extend(asyncio.all_tasks(loop))
        return bool(search.queue)

    def _stack_of(self, actor: Any) -> tuple[list[FrameType], list[Any]]:
        """Its frames, and if it is a suspended task, its coroutines."""
        if type(actor) is not int and not _is_running(actor):
            suspended = coroutines.coroutines_of(actor)
            return coroutines.frames_of(suspended), suspended
        thread = actor if type(actor) is int else self._thread_of(actor.get_loop())
        return stack_of(self._top_of(thread)), []

    def tasks_of(self, step: Step) -> list[Actor]:
        """The tasks that have this step in their context, whether or not anything awaits them."""
        return self._tasks_by_step.get(step, [])

    @lazy
    def _tasks_by_step(self) -> dict[Step | None, list[Actor]]:
        found: dict[Step | None, list[Actor]] = {}
        deadline = self._search_deadline()
        for task in (task for loop in self._loops for task in asyncio.all_tasks(loop)):
            if thread_time() > deadline:
                break
            found.setdefault(self.last_step_of(task), []).append(task)
        return found

    def is_timed(self, actor: Actor) -> bool:
        """Whether a timer may end the wait of this task or future, or of one that awaits it."""
        return timers.is_future(actor) and (self._timed is None or actor in self._timed)

    @lazy
    def _timed(self) -> set[Actor] | None:
        deadline, runs_own = self._search_deadline(), {run.task for run in self._runs()}
        pending: list[Actor] = []
        for timer in timers.timers(self._loops):
            if thread_time() > deadline:
                return None
            pending += timers.ended_by(timer, lambda t: t in runs_own or not self.step_of(t))
        timed: set[Actor] = set()
        for actor in pending:
            if actor not in timed and type(actor) is not int:  # a thread can't be cancelled
                timed.add(actor)
                if (
                    is_a(actor, asyncio.Future)
                    and (b := self.look(actor).block).relation == "works"
                ):
                    pending += b.on
        return None if self.is_spent else timed

    def dead_producer(self, subject: object, frames: list[FrameType]) -> deaths.Death | None:
        if id(subject) not in self._dead:
            self._dead[id(subject)] = deaths.dead_producer(subject, frames)
        return self._dead[id(subject)]
