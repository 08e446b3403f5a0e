"""What runs in a stopped step's place: the user's fallback, or a note for the model."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from stallwatch.model.incident import Incident
from stallwatch.tracking.repeats.fingerprints import State
from stallwatch.tracking.steps import Step
from stallwatch.tracking.stoppable import Job

STOPPED_CALL = (
    "[stallwatch] This call did not answer in time and was stopped. It may or may not have taken "
    "effect. Do not simply make it again: go on without its result, and say what is unconfirmed."
)
LOOPING = (
    "[stallwatch] This call kept repeating itself without getting anywhere, and was stopped. Some "
    "of its work may have taken effect. Go on without its result, and say what is unconfirmed."
)
TIMED_OUT = "[stallwatch] This step did not answer in time and was stopped."
REPEATED_CALL = (
    "[stallwatch] This call was not made, since an equal one has been made already and may have "
    "taken effect. Go on without making it again."
)

Convert = Callable[[Any], Any]


def text_of(incident: Incident) -> str:
    return LOOPING if incident.kind == "livelock" else STOPPED_CALL


def note(step: Step, incident: Incident, *, awaited: bool) -> Job:
    assert step.origin is not None
    return (_aconverted if awaited else _converted), (step.origin.from_note, text_of(incident)), {}


def fallback(step: Step, function: Callable[..., Any], incident: Incident, *, awaited: bool) -> Job:
    given = step.input.value if isinstance(step.input, State) else step.input
    convert = step.origin.from_fallback if step.origin else None
    return (_afall_back if awaited else _fall_back), (function, incident, given, convert), {}


def _converted(convert: Convert | None, value: Any) -> Any:
    return convert(value) if convert else value


async def _aconverted(convert: Convert | None, value: Any) -> Any:
    value = _converted(convert, value)
    return await value if inspect.isawaitable(value) else value


def _fall_back(function: Any, incident: Incident, given: object, convert: Convert | None) -> Any:
    value = function(incident, given)
    return _converted(convert, _run_to_end(value) if inspect.isawaitable(value) else value)


async def _afall_back(
    function: Any, incident: Incident, given: object, convert: Convert | None
) -> Any:
    if inspect.iscoroutinefunction(function):
        value = function(incident, given)
    else:
        value = await asyncio.to_thread(function, incident, given)
    return await _aconverted(convert, await value if inspect.isawaitable(value) else value)


def _run_to_end(awaitable: Any) -> Any:
    async def wait() -> Any:
        return await awaitable

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a sync step that was called on a loop's thread
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(copy_context().run, asyncio.run, wait()).result()
    return asyncio.run(wait())
