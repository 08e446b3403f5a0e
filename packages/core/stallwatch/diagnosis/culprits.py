"""Describes one stuck step or thread."""

from __future__ import annotations

import asyncio
import threading
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

from stallwatch.cpython.frames import is_importing, is_ours, is_users, line_of
from stallwatch.cpython.variables import is_a
from stallwatch.cpython.workers import thread_with
from stallwatch.diagnosis import wording
from stallwatch.diagnosis.libraries import Inside, library_around
from stallwatch.diagnosis.wording import MAX_NAMED, Wait
from stallwatch.model.fields import Culprit, Explanation
from stallwatch.model.guard import guarded
from stallwatch.model.names import plain
from stallwatch.stacks.blocks import Actor, Block, Reason, Sighting
from stallwatch.stacks.look import Look
from stallwatch.stacks.snapshot import actor_of
from stallwatch.stacks.starters import starter_of
from stallwatch.stacks.trail import (
    callers_of,
    frames_along,
    last_with_frames,
    trail_from,
    trail_to_cause,
    within_loop,
)
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import label, path_of

MAX_FRAMES = 40
MAX_DETAIL = 500

_UNREAD = Wait(Block(), Inside())


class Diagnosis(NamedTuple):
    culprit: Culprit
    advice: str
    wait: Wait


def diagnose_step(step: Step, look: Look) -> Diagnosis:
    culprit = Culprit(path_of(step), quiet_for=round(look.now - step.alive, 3))
    wait = _UNREAD
    told = Explanation("has not started on any thread or task", wording.explain(wait).advice)
    with guarded("reading a stack"):
        if (outermost := actor_of(step.run)) is not None:
            look.stacks.look(outermost)  # first, as it shows which packages are the user's
        if trail := trail_to_cause(step, look.stacks):
            wait, frames = _read(trail, look)
            told = wording.explain(wait)
            if not any(map(is_users, inner := within_loop(frames))):
                callers = callers_of(step, look.stacks)
                frames = callers + inner if callers else frames
            culprit = _with_stack(culprit, frames)
    lines = (origin.called_at for origin in step.origins())
    culprit = replace(culprit, where=culprit.where or next(filter(None, lines), None))
    culprit = replace(culprit, blocks_loop=wait.blocks_loop)
    told = _known_better(step, told.kind, look) or told
    return Diagnosis(_with_words(culprit, told), told.advice, wait)


def _known_better(step: Step, kind: str, look: Look) -> Explanation | None:
    """What an adapter, the program or the HTTP layer knows. The stack shows a wait of `kind`."""
    for call in [call for call, waiter in list(step.run.blocked_in.items()) if waiter is step][
        ::-1
    ]:
        with guarded("asking an adapter about a wait"):
            if told := call.explain():
                return _of_kind(Explanation(*told), "agent")
    tree = look.tree(step.run)
    if waits := tree.waits.get(step):
        names = (" or " if waits[0].any else " and ").join(map(plain, waits[0].names[:MAX_NAMED]))
        absent = tree.absent(step)
        missing = (plain(name) for name in absent if name not in step.run.elsewhere)
        return wording.declared(names, next(missing, None), bool(absent))
    if (io := step.io) is not None and _may_be_io(kind, io.in_flight):
        with guarded("describing a request"):
            if request := io.describe(look.now):
                return _of_kind(Explanation(*request), "http")
    return None


def _of_kind(told: Explanation, usual: str) -> Explanation:
    return told._replace(kind=told.kind or usual)


def _may_be_io(kind: str, in_flight: bool) -> bool:
    """Between requests, only the client's pause and its own work are the server's doing."""
    if in_flight:
        return kind not in ("cpu", "lock")
    return kind in ("sleep", "http", "socket", "cpu", "unknown", "")


def diagnose_thread(thread: threading.Thread, look: Look) -> Diagnosis:
    """A thread that no open step runs on, under the step that has left it behind."""
    stacks, name = look.stacks, plain(thread.name)
    trail, starter = trail_from(thread.ident, None, stacks), starter_of(thread)
    wait, frames = _read(trail, look)
    told = wording.explain(wait)
    step = stacks.last_step_of(thread.ident)  # a pool's thread may have been started for another
    if run := step.run if step else starter and starter.run():
        # A framework that gives up on a step may close its run, and leave the step running.
        threads = {each.thread for each in trail}
        step = next((each for each in list(run.steps)[::-1] if each.thread in threads), step)
    path = path_of(step) if step else map(plain, starter.raw_path if starter else ())
    culprit = _with_stack(Culprit([*path, name]), frames)
    if starter is not None and starter.where:
        told = told._replace(detail=f"{told.detail}; the thread was started at {starter.where}")
        culprit = replace(culprit, where=culprit.where or starter.where)
    advice = wording.exit_advice(in_pool=thread.ident in stacks.pools.jobs)
    return Diagnosis(_with_words(culprit, told), advice, wait)


def _read(trail: list[Sighting], look: Look) -> tuple[Wait, list[FrameType]]:
    stacks = look.stacks
    if (first := stacks.block_of(trail[-1].actor)).relation == "freezes" and trail[-1].frames:
        trail = [stacks.look(first.on[0])]  # what it awaits is beside the point
    last = last_with_frames(trail)
    frames = frames_along(trail)
    block, inside, death = _settle(last, trail, look), Inside(), None
    with guarded("looking up a library"):
        inside = library_around(frames, block.call, look.libraries)
    if block.kind in ("future", "queue", "event") and not block.on:
        with guarded("looking for a dead producer"):
            death = stacks.dead_producer(block.subject, frames)
    # An idle loop's thread holds up nothing, and neither does a task that is suspended.
    thread = last.thread if last.block.reason is not Reason.IDLE_LOOP else None
    frozen = [plain(run.name) for run in stacks.runs_frozen_by(thread)] if thread else []
    blocks_loop = bool(frozen or (thread and is_a(last.actor, asyncio.Task)))
    own_lock = block.reason is Reason.LOCK and list(block.on) == [last.actor]
    return Wait(block, inside, death, blocks_loop, frozen, own_lock), frames


def _settle(last: Sighting, trail: list[Sighting], look: Look) -> Block:
    """The last wait on the trail, with what the rest of the trail adds to it."""
    block, end = replace(last.block), trail[-1].block
    says_little = block.kind in ("unknown", "file", "sleep", "lock") and not end.on
    if says_little and last.thread is not None and is_importing(last.frames):
        return Block(Reason.IMPORT)
    if (
        block.kind == "unknown"
        and last.thread is not None
        and look.stacks.is_computing(last.thread)
    ):
        return Block(Reason.COMPUTING, call=block.call)
    if end is not last.block and end.reason is not Reason.UNKNOWN:
        block = replace(end, timeout=block.timeout)  # a future knows more than its waiter
        block.subject = last.block.subject if end.subject is None else end.subject
    block.on = end.on
    if not block.timed:
        block.timeout = next((s.block.timeout for s in trail if s.block.timed), block.timeout)
    if block.timeout is None and any(look.stacks.is_timed(each.actor) for each in trail):
        block.timeout = ...  # a timer can reach it, but may be there for something else
    if block.on and end.relation != "freezes":
        block.peer = ", ".join(dict.fromkeys(_name(actor, look) for actor in block.on[:MAX_NAMED]))
    return block


def _name(actor: Actor, look: Look) -> str:
    if step := look.stacks.step_of(actor):
        return label(step.name, step.agent)
    own = [frame for frame in look.stacks.look(actor).frames if is_users(frame)]
    thread = thread_with(actor) if type(actor) is int else None
    name = f'the thread "{thread.name}"' if thread else "a task"
    return f"{name} at {line_of(own[-1])}" if own else name


def _with_words(culprit: Culprit, told: Explanation) -> Culprit:
    return replace(
        culprit,
        blocked_on=told.kind or "unknown",
        detail=plain(told.detail, MAX_DETAIL),
        reason=told.reason,
        peer=told.peer and plain(told.peer),
    )


def _with_stack(culprit: Culprit, frames: list[FrameType]) -> Culprit:
    frames = [frame for frame in frames if not is_ours(frame)]
    own = [frame for frame in frames if is_users(frame)][-MAX_FRAMES // 2 :]
    kept = {*own, *frames[len(own) - MAX_FRAMES :]}
    frames = [frame for frame in frames if frame in kept]
    return replace(
        culprit,
        where=line_of(own[-1]) if own else None,
        stack=[plain(f"{line_of(frame)} in {frame.f_code.co_name}", 300) for frame in frames],
        user_frames=[index for index, frame in enumerate(frames) if frame in own],
    )
