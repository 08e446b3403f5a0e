"""Wraps a framework's function so that each watched call runs as the step that a spec makes.

A fault in a spec is logged, and the call goes on unwatched. Outside a run, a call that can't
start one costs a single read of a context variable.
"""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CoroutineType
from typing import Any

from stallwatch.adapter.marks import Marks
from stallwatch.adapter.specs import Entry, Model, Shape, Spec
from stallwatch.model.errors import StallError
from stallwatch.model.guard import fault, guarded
from stallwatch.tracking.calls import Call, Framework
from stallwatch.tracking.steps import CURRENT, Step, current, has_submitted
from stallwatch.tracking.streams import aiterate, arelay, iterate, relay

Function = Callable[..., Any]
Arguments = tuple[Any, ...]

WIND_DOWN_PAUSE, WIND_DOWN_PAUSES = 0.02, 500  # longer than it takes to abandon a thread


def shape_of(function: object) -> Shape:
    if inspect.iscoroutinefunction(function):
        return "async call"
    if inspect.isasyncgenfunction(function):
        return "async stream"
    return "stream" if inspect.isgeneratorfunction(function) else "call"


class Runner:
    """Runs the calls of one function under one spec."""

    def __init__(
        self, spec: type[Spec], original: Function, framework: Framework, marks: Marks
    ) -> None:
        self.spec, self.original, self.framework, self.marks = spec, original, framework, marks
        self.starts_runs, self.merges = spec.starts_runs, spec.merges  # quicker to read here

    def begin(self, args: Arguments, kwargs: dict[str, Any]) -> tuple[Spec, Step | None]:
        """The call, and its step: a new one, the open one that it merges with, or None."""
        call = self.spec()
        call.original, call.args, call.kwargs = self.original, args, kwargs
        call.owner = owner = args[0] if args else self
        call.parent = parent = current()
        try:
            if self.merges and parent and (outer := parent.origin) and outer.owner is owner:
                return call, parent
            if self.starts_runs:
                call.marks = self.marks
                if parent is not None and isinstance(call, Entry) and has_submitted(parent):
                    # It may outlive that run, so it gets its own if it is marked.
                    call.parent = None
                call.mark = call.find_mark(*args, **kwargs)
                if call.parent is None and not call.needs_mark:
                    call.mark = self.marks.or_default(call.mark)
            if call.parent is None and call.mark is None:
                if parent is None:
                    return call, None
                call.parent = parent
            call.framework = self.framework
            if (step := call.begin(*args, **kwargs)) is not None:
                step.origin = call
                if step.kind == "model" and isinstance(call, Model):
                    _tell(call, step)
            return call, step
        except Exception as error:
            fault("opening a step", error)
            return call, None

    def wrapper(self, shape: Shape) -> Function:
        original, begin, spec = self.original, self.begin, self.spec
        starts_runs, in_run = spec.starts_runs, CURRENT.get
        # Most specs leave these hooks alone, and then need no frame of ours around the call.
        direct = spec.attempt is Spec.attempt and spec.around is Spec.around

        def call(*args: Any, **kwargs: Any) -> Any:
            if in_run() is None and not starts_runs:
                return original(*args, **kwargs)
            call, step = begin(args, kwargs)
            if step is None:
                return call.original(*call.args, **call.kwargs)
            if step.origin is not call:
                return call.merged(step)
            if not call.repeatable:
                return _once(call, step)
            if direct:
                return step.call(original, *call.args, **call.kwargs)
            return step.call(_attempt, call)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if in_run() is None and not starts_runs:
                return await original(*args, **kwargs)
            call, step = begin(args, kwargs)
            if step is None:
                return await call.original(*call.args, **call.kwargs)
            if step.origin is not call:
                return await _awaited(call.merged(step))
            if not call.repeatable:
                return await _aonce(call, step)
            if direct:
                return await step.acall(original, *call.args, **call.kwargs)
            return await step.acall(_aattempt, call)

        def stream(read: Function, /, *args: Any, **kwargs: Any) -> Any:
            if in_run() is None and not starts_runs:
                return original(*args, **kwargs)
            call, step = begin(args, kwargs)
            if step is None:
                return call.proceed()
            if step.origin is not call:
                return call.merged(step)
            each = None if type(call).on_item is Spec.on_item else partial(_show, call, step)
            return read(step, partial(call.attempt, step), each, retry=call.repeatable)

        shells: dict[Shape, Function] = {
            "call": call,
            "async call": acall,
            "stream": relay(partial(stream, iterate)),
            "async stream": arelay(partial(stream, aiterate)),
        }
        return shells[shape]


def _tell(call: Model, step: Step) -> None:
    if (note := step.note()) is not None:
        with guarded("adding a note to a prompt"):
            call.add_note(note)


def _show(call: Spec, step: Step, item: object) -> None:
    try:
        call.on_item(step, item)
    except Exception as error:
        fault("reading an item of a stream", error)


def _attempt(call: Spec) -> Any:
    step: Any = CURRENT.get()  # not the step that `begin` made, if a new thread has taken over
    if type(call).around is Spec.around:
        return call.attempt(step)
    with call.around(step):
        return call.attempt(step)


def _aattempt(call: Spec) -> Awaitable[Any]:
    """A coroutine of ours is resumed at each wake of the call, so there is one only if needed."""
    step: Any = CURRENT.get()
    if type(call).around is not Spec.around:
        return _around(call, step)
    result = call.attempt(step)
    return result if type(result) is CoroutineType else _awaited(result)


async def _around(call: Spec, step: Step) -> Any:
    with call.around(step):
        result = call.attempt(step)
        return await (result if type(result) is CoroutineType else _awaited(result))


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _once(call: Spec, step: Step) -> Any:
    with step:
        try:
            result = _attempt(call)
        except StallError:
            if call.winds_down and is_stopped(step):
                for pause in _winding_down(step):
                    time.sleep(pause)
                with guarded("cleaning up after an abort"):
                    call.after_abort(step)
            raise
        with guarded("reading a step's result"):
            call.on_result(step, result)
    return result


async def _aonce(call: Spec, step: Step) -> Any:
    with step:
        try:
            result = await _aattempt(call)
        except StallError:
            if call.winds_down and is_stopped(step):
                await stopped_inside(step)
                with guarded("cleaning up after an abort"):
                    if inspect.isawaitable(cleaning := call.after_abort(step)):
                        await cleaning
            raise
        with guarded("reading a step's result"):
            call.on_result(step, result)
    return result


def _winding_down(step: Step) -> Iterator[float]:
    """Pauses until the branches of an aborted step have stopped.

    A framework raises the first branch's error at once, and an agent that is still being stopped
    would refuse its next call.
    """
    for _ in range(WIND_DOWN_PAUSES):
        running = (each for each in list(step.run.steps) if each is not step and not each.parked)
        if not any(step in each.lineage() for each in running):
            return
        yield WIND_DOWN_PAUSE


async def stopped_inside(step: Step) -> None:
    """Wait, for a bounded time, until the steps inside an aborted one have stopped."""
    for pause in _winding_down(step):
        await asyncio.sleep(pause)


def is_stopped(step: Step) -> bool:
    """Whether recovery is ending this step, or one around it."""
    return any(each.stopped for each in step.lineage())


@contextmanager
def blocked_in(step: Step, call: Call) -> Iterator[None]:
    """For as long as the block takes, the core asks `call` what the step is waiting for."""
    step.run.blocked_in[call] = step
    try:
        yield
    finally:
        step.run.blocked_in.pop(call, None)
