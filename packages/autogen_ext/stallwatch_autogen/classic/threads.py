"""Takes the current step along where AutoGen moves work to a thread without its context."""

from collections.abc import Coroutine
from typing import Any

from stallwatch.adapter import CURRENT, Step, current, guarded
from stallwatch_autogen.classic.base import Method

# An async turn asks its model on a pool's thread, where only the agent and the messages tell
# which turn it is. By the agent's id: the step of each open turn, and its last message.
_open_turns: dict[int, dict[Step, Any]] = {}


def wrap_async_turn(original: Method) -> Method:
    async def a_generate_reply(agent: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (step := current()) is None or step in _open_turns.get(id(agent), ()):
            return await original(agent, *args, **kwargs)
        turns = _open_turns.setdefault(id(agent), {})
        turns[step] = None
        try:
            return await original(agent, *args, **kwargs)
        finally:
            del turns[step]
            if not turns:
                _open_turns.pop(id(agent), None)

    return a_generate_reply


def wrap_last_hook(original: Method) -> Method:
    """What this returns is what the turn's reply functions get."""

    def process(agent: Any, /, *args: Any, **kwargs: Any) -> Any:
        messages = original(agent, *args, **kwargs)
        if (turns := _open_turns.get(id(agent))) and (step := current()) in turns:
            with guarded("following an async turn"):
                turns[step] = messages[-1] if messages else None
        return messages

    return process


def turn_that_asks(agent: object, prompt: list[Any] | None) -> Step | None:
    """The open async turn of this agent that a prompt was made for."""
    turns = list(_open_turns.get(id(agent), {}).items())
    if len(turns) == 1:
        return turns[0][0]
    last = prompt[-1] if prompt else None
    for step, message in turns:
        if message and any(each is last for each in (message, *message.get("tool_responses", ()))):
            return step
    return None


def wrap_run_in_thread(original: Method) -> Method:
    """A sync chat of AG2 awaits an async tool on a new thread, and loses what that raises."""

    def run(agent: Any, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if (step := current()) is None:
            return original(agent, coroutine)

        async def in_step() -> tuple[Any, BaseException | None]:
            CURRENT.set(step)
            try:
                return await coroutine, None
            except BaseException as error:
                return None, error

        result, error = original(agent, in_step())
        if error is not None:
            raise error
        return result

    return run
