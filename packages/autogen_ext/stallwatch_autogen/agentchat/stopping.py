"""The calls that wait for a runtime's published messages, and so get the error of an abort."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from stallwatch.adapter import Call, Step, blocked_in, current, is_stopped
from stallwatch_autogen.agentchat import teams
from stallwatch_autogen.agentchat.base import Method, adapter, dispatcher_of
from stallwatch_autogen.agentchat.messages import RuntimeState


class _Stop(Call):
    """One such call. Outside a run it is a run itself, and paused: handlers have their own."""

    def __init__(self, runtime: Any) -> None:
        self.state, self.pause = RuntimeState.of(runtime), ExitStack()
        self.loop = asyncio.get_running_loop()
        self.run: Step | None = None

    async def wait(self, original: Method, *args: Any) -> None:
        state, step = self.state, current()
        if step is not None:
            await self._wait_in(step, original, *args)
        elif (mark := adapter.mark_for(adapter.marks.get(state.runtime))) is not None:
            with mark.watchdog.run(original.__name__) as self.run, self.pause:
                self.run.queue_depth = state.depth
                self.pause.enter_context(self.run.paused())
                await self._wait_in(self.run, original, *args)
        else:
            await original(state.runtime, *args)
        error, state.abort = state.abort, None
        if error is not None:
            raise error

    async def _wait_in(self, step: Step, original: Method, *args: Any) -> None:
        runtime = self.state.runtime
        dispatcher, team = dispatcher_of(runtime), teams.around(step, runtime)
        if team is not None:
            team.closer = asyncio.current_task()
        try:
            with nullcontext() if team else blocked_in(step, self):
                await original(runtime, *args)
        except (asyncio.CancelledError, TimeoutError):
            if dispatcher is not None and is_stopped(step):
                # It would run for ever, and `stop_when_idle` has made the runtime forget it.
                await (runtime if dispatcher_of(runtime) is dispatcher else dispatcher).stop()
            raise
        if team is None:
            step.heartbeat()  # raises if the handlers ended because this run was stopped


class _WhenIdle(_Stop):
    def is_idle(self) -> bool:
        """It hangs on an idle runtime after an intervention handler has dropped a message."""
        return self.state.is_idle()


class _When(_Stop):
    """It polls a condition that handlers are to meet. An idle runtime may just be waiting for
    requests, so it is timed only after a handler has failed on what was sent before the call."""

    sent_before: int | None = None

    def check(self, condition: Callable[[], bool]) -> bool:
        state = self.state
        if condition():
            return True
        if self.sent_before is None:
            self.sent_before = state.from_outside
        if self.run is not None and self.explain():
            self.pause.close()
        elif self.run is not None and not self.run.pauses:
            self.pause.enter_context(self.run.paused())
        return state.abort is not None and state.is_idle()

    def explain(self) -> tuple[str, str] | None:
        state = self.state
        if not (state.failure and state.from_outside == self.sent_before and state.is_idle()):
            return None
        detail = f"its condition is not met: {state.failure}, and no message has come since"
        return detail, "catch that error in the handler, or wait with stop_when_idle()"


def wrap_stop_when_idle(original: Method) -> Method:
    async def stop_when_idle(self: Any) -> None:
        await _WhenIdle(self).wait(original)

    return stop_when_idle


def wrap_stop_when(original: Method) -> Method:
    async def stop_when(self: Any, condition: Callable[[], bool]) -> None:
        call = _When(self)
        await call.wait(original, lambda: call.check(condition))

    return stop_when
