"""Sleeps that recovery can refuse or end. The real `time.sleep` can be woken only by a signal."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import BuiltinFunctionType
from typing import Any

from stallwatch.cpython.patches import replaced
from stallwatch.cpython.threads import Lock

SHORT = 0.25  # a sleep up to this long is waited out


def _is_long(seconds: Any) -> bool:
    return type(seconds) in (int, float) and SHORT < seconds < threading.TIMEOUT_MAX


class _Sleep:
    """An object, since a function would become a method where a class keeps `time.sleep`."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._sleep, self._check = time.sleep, check
        functools.update_wrapper(self, self._sleep)

    def __call__(self, seconds: Any, /) -> None:
        self._check()
        if _is_long(seconds):
            waiter = Lock()
            waiter.acquire()
            waiter.acquire(timeout=seconds)  # it reads no clock that a test can freeze
        else:
            self._sleep(seconds)

    def __reduce__(self) -> str:
        return "sleep"


interruptible = _Sleep.__call__  # to end it, release its variable `waiter`


def replacing_sleep(check: Callable[[], None]) -> AbstractContextManager[None]:
    """A sleep that someone else has replaced, such as gevent or a test's mock, is left alone."""
    if type(time.sleep) is not BuiltinFunctionType:
        return nullcontext()
    return replaced(time, "sleep", _Sleep(check))


def checking_async_sleep(check: Callable[[], None]) -> AbstractContextManager[None]:
    original = asyncio.sleep

    @functools.wraps(original)
    def sleep(*args: Any, **kwargs: Any) -> Any:  # no coroutine, which would add a frame
        try:
            check()
        except Exception as error:
            return refuse(error)
        return original(*args, **kwargs)

    async def refuse(error: Exception) -> None:
        await original(0.01)  # or a loop that swallows the error would freeze the event loop
        raise error

    return replaced(asyncio, "sleep", sleep)
