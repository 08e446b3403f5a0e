"""Describes one stuck step or thread."""

from __future__ import annotations

import asyncio
import threading
from dataclasses import replace
from types import FrameType

from stallwatch.cpython.frames import is_a, is_ours, is_users, line_of
from stallwatch.model.fields import Culprit
from stallwatch.model.guard import guarded
from stallwatch.model.names import plain
from stallwatch.stacks.blocks import Actor, Block, Sighting
from stallwatch.stacks.look import Look
from stallwatch.stacks.trail import callers_of, trail_of
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import label, path_of

MAX_FRAMES = 40
MAX_DETAIL = 500
MAX_NAMED = 4

_ADVICE = {
    "http": 'set a timeout on the client, or Watchdog(http=HttpLimits(), on_stall="retry")',
    "socket": "check the peer, and give the socket a timeout",
    "lock": "find out why the holder doesn't let go, or acquire the lock with a timeout",
    "future": "find who should complete the future, and wait on it with a timeout",
    "queue": "find who should serve the queue, and wait on it with a timeout",
    "event": "find who should set the event, and wait on it with a timeout",
    "thread": "look at what that thread does, and join it with a timeout",
    "subprocess": "run the child with timeout=, and with stdin=DEVNULL in case it asks a question",
    "stdin": "remove the prompt, or if someone will answer, use stallwatch.waiting_for_human()",
    "sleep": "give the wait a deadline, or call stallwatch.mark_progress() if it is at work",
    "cpu": "check the loop's exit condition, or call stallwatch.mark_progress() if it is at work",
    "agent": "check the name that it waits on, and that this step gets started",
}
_OTHERWISE = 'if this step is just slow, give it a budget; to free it, Watchdog(on_stall="retry")'


def step_culprit(step: Step, look: Look) -> tuple[Culprit, str]:
    """A culprit, and the advice that goes with it."""
    culprit, advice = Culprit(path_of(step), quiet_for=round(look.now - step.alive, 3)), ""
    with guarded("reading a stack"):
        culprit, advice = _read(culprit, trail_of(step, look.stacks), look, step)
    lines = (origin.called_at for origin in step.origins())
    culprit = replace(culprit, where=culprit.where or next(filter(None, lines), None))
    tree = look.tree(step.run)
    if waits := tree.waits.get(step):
        names = (" or " if waits[0].any else " and ").join(map(plain, waits[0].names[:MAX_NAMED]))
        detail = f"waits on {names}"
        absent = tree.absent(step)
        if missing := [name for name in absent if name not in step.run.elsewhere]:
            detail += f", but {plain(missing[0])} has no open step"
        elif absent:
            detail += ", in another process"
        culprit, advice = replace(culprit, blocked_on="agent", detail=detail), ""
    elif (io := step.io) is not None and _may_be_io(culprit.blocked_on, io.in_flight):
        with guarded("describing a request"):
            if told := io.describe(look.now):
                culprit, advice = replace(culprit, blocked_on="http", detail=told[0]), told[1]
    for call in [call for call, waiter in list(step.run.blocked_in.items()) if waiter is step]:
        with guarded("asking an adapter about a wait"):
            if told := call.explain():
                detail, advice = plain(told[0], MAX_DETAIL), told[1]
                culprit = replace(culprit, blocked_on="agent", detail=detail)
    return culprit, advice or _ADVICE.get(culprit.blocked_on, _OTHERWISE)


def _may_be_io(blocked_on: str, in_flight: bool) -> bool:
    """Between requests, only the client's pause and its own work are the server's doing."""
    if in_flight:
        return blocked_on not in ("cpu", "lock")
    return blocked_on in ("sleep", "http", "socket", "cpu", "unknown")


def thread_culprit(thread: threading.Thread, look: Look) -> Culprit:
    return _read(Culprit([plain(thread.name)]), [look.stacks.look(thread.ident)], look, None)[0]


def _read(
    culprit: Culprit, trail: list[Sighting], look: Look, step: Step | None
) -> tuple[Culprit, str]:
    stacks = look.stacks
    if not trail:
        return replace(culprit, detail="has not started on any thread or task"), ""
    if (first := stacks.block_of(trail[-1].actor)).relation == "freezes" and trail[-1].frames:
        trail = [stacks.look(first.on[0])]  # what it awaits is beside the point
    last = next((each for each in reversed(trail) if each.frames), trail[0])
    block, advice = _settle(last, trail, look), ""
    frames = [frame for each in trail for frame in each.frames]
    if step is not None and not any(map(is_users, frames)):
        frames = callers_of(step, stacks) + frames
    detail = block.describe()
    if block.kind in ("future", "queue", "event") and not trail[-1].block.on:
        with guarded("looking for a dead producer"):
            if death := stacks.dead_producer(block.subject, frames):
                detail += f"; {death}"
                advice = "fix that error, and have the producer pass its failures on to the waiter"
    if "process pool" in detail:
        advice = "find out what the job is stuck on, and wait for its result with a timeout"
    if frozen := _frozen_runs(last, look):
        detail += f"; this blocks the event loop, which freezes {frozen}"
        advice = "await the async form of this call, or move it off the loop with asyncio.to_thread"
    return _with_stack(
        replace(culprit, blocked_on=block.kind, detail=plain(detail, MAX_DETAIL)), frames
    ), advice


def _settle(last: Sighting, trail: list[Sighting], look: Look) -> Block:
    """The last wait on the trail, with what the rest of the trail adds to it."""
    block, end = replace(last.block), trail[-1].block
    if block.kind == "unknown" and last.thread is not None and look.stacks.is_computing(last):
        return Block("cpu", "is computing")
    if end is not last.block and end.what:  # a future, which knows more than its waiter
        block.kind, block.what = end.kind, end.what
    block.on = end.on
    if block.timeout in (None, ...):
        block.timeout = next((s.block.timeout for s in trail if s.block.timed), block.timeout)
    if block.on and end.relation != "freezes":
        who = ", ".join(dict.fromkeys(_name(actor, look) for actor in block.on[:MAX_NAMED]))
        block.what += {"lock": f" held by {who}", "agent": f" from {who}"}.get(
            block.kind, f", held up by {who}"
        )
    block.what = block.what or "is in a call that stallwatch can't see into"
    return block


def _name(actor: Actor, look: Look) -> str:
    if step := look.stacks.step_of(actor):
        return label(step.name, step.agent)
    own = [frame for frame in look.stacks.look(actor).frames if is_users(frame)]
    thread = next((each for each in threading.enumerate() if each.ident == actor), None)
    name = f'the thread "{thread.name}"' if thread else "a task"
    return f"{name} at {line_of(own[-1])}" if own else name


def _frozen_runs(last: Sighting, look: Look) -> str:
    """If this thread is holding up an event loop, the runs on that loop."""
    if last.thread is None or last.block.what == "runs an idle event loop":
        return ""
    names = [plain(run.name) for run in look.stacks.runs_frozen_by(last.thread)]
    if not names and not is_a(last.actor, asyncio.Task):
        return ""
    shown = ", ".join(f'"{name}"' for name in list(dict.fromkeys(names))[:MAX_NAMED])
    return f"{len(names)} run{'s' * (len(names) != 1)} ({shown})" if names else "all its tasks"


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
