"""Runs a method that returns an awaitable, or with `stream=True` a `ResponseStream`, as a step.

The method is called at once, as it would be unwatched, since it checks its arguments and reads
the caller's context. The step opens when the result is first awaited or read.
"""

import inspect
from collections.abc import AsyncGenerator
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from agent_framework import ResponseStream

from stallwatch import adapter as kit
from stallwatch.adapter import Step
from stallwatch_autogen.framework.base import Method, adapter

# Whose method is being called. Its layers call one another before the step is open.
_calling: ContextVar[object] = ContextVar("stallwatch_calling", default=None)


class Responding(kit.Spec):
    made: Any = None  # for the first attempt
    stream: Any = None  # of the latest attempt
    replacement: Any = None  # a fallback's response

    @classmethod
    def wrap(cls, original: Method) -> Method:
        def call(*args: Any, **kwargs: Any) -> Any:
            step = None if _calling.get() is args[0] else adapter.begin(cls, original, args, kwargs)
            if step is None or (responding := kit.call_of(step, cls)) is None:
                return original(*args, **kwargs)
            return responding.start(step)

        return call

    def start(self, step: Step) -> Any:
        token = _calling.set(self.owner)
        try:
            self.made = made = self.proceed()
        finally:
            _calling.reset(token)
        self.streams = bool(self.kwargs.get("stream")) or hasattr(made, "__aiter__")
        if not self.streams:
            return self._response(step) if inspect.isawaitable(made) else made
        updates = kit.aiterate(step, partial(self._updates, step), partial(self._show, step))
        if hasattr(made, "__aiter__") and not isinstance(made, ResponseStream):
            return updates
        return ResponseStream(updates, finalizer=self._final, cleanup_hooks=[self._clean_up])

    def attempt(self, step: Step | None = None) -> Any:
        made, self.made = self.made, None
        return self.proceed() if made is None else made

    async def _response(self, step: Step) -> Any:
        try:
            return await step.acall(self.attempt)
        finally:
            await self._clean_up()

    async def _clean_up(self) -> None:
        """Close what the method has made, read or not.

        Our generators leave a `ResponseStream` open: if the program drops it, asyncio closes the
        generators inside it one by one, and a second closing would collide with that.
        """
        made, self.made = self.made, None
        if inspect.iscoroutine(made):
            made.close()
        elif isinstance(made, ResponseStream):
            self.stream = made
        if isinstance(self.stream, ResponseStream):
            await self.stream.close()

    async def _updates(self, step: Step) -> AsyncGenerator[Any, None]:
        if self.stream is not None:
            await self._clean_up()  # after an earlier attempt
        stream = self.attempt()
        self.stream = stream = stream if hasattr(stream, "__aiter__") else await stream
        is_plain = not isinstance(stream, ResponseStream)
        async with kit.closing_stream(stream) if is_plain else nullcontext(stream) as updates:
            async for update in updates:
                yield update
        if not is_plain:
            response = await stream.get_final_response()
            with kit.guarded("reading a step's result"):
                self.on_result(step, response)

    def _show(self, step: Step, update: Any) -> None:
        try:
            self.on_item(step, update)
        except Exception as error:
            kit.fault("reading an item of a stream", error)

    async def _final(self, updates: object) -> Any:
        return self.replacement or await self.stream.get_final_response()

    def response_and_update(self, value: Any) -> tuple[Any, Any]:
        """A fallback's value as this call's whole response, and as its stream's only item."""
        raise NotImplementedError

    def from_fallback(self, value: Any) -> Any:
        self.replacement, update = self.response_and_update(value)
        return update if self.streams else self.replacement
