"""Calls of tools, code executors and models, as steps.

Executors and model clients have no common base, so each class is wrapped when a run first uses it.
A model's step is the call of one client, so that the next in a `config_list` can take over.
"""

import json
import sys
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import httpx

from stallwatch import StallError
from stallwatch import adapter as kit
from stallwatch.adapter import CURRENT, Step, call_of, current
from stallwatch_autogen.classic.base import Method, adapter, clients_of, is_selecting
from stallwatch_autogen.classic.threads import turn_that_asks


class _Asked(kit.Tool):
    """One agent runs what another's model has asked for, and the call goes by the latter."""

    merges = False

    def step_for(self, name: str, input: object) -> Step:
        turn = self.parent and self.parent.origin
        self.answers_model = hasattr(turn, "asker")
        return self.new_step(name, input, agent=getattr(turn, "asker", None))


class ToolCall(_Asked):
    def begin(self, agent: Any, /, func_call: Any, *_: Any, **__: Any) -> Step:
        self.name, arguments = func_call.get("name"), func_call.get("arguments")
        with suppress(TypeError, ValueError):
            arguments = json.loads(arguments)
        if self.function() is None:  # a name that the model has made up is private
            return self.step_for("unknown tool", [self.name, arguments])
        return self.step_for(self.name, arguments)

    def function(self) -> object:
        return self.owner.function_map.get(self.name)

    def content(self, result: Any) -> object:
        return result[1].get("content")

    def has_failed(self, result: Any) -> bool:
        return not result[0]

    def from_fallback(self, value: Any) -> Any:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        return True, {"name": self.name, "role": "function", "content": text}


class CodeRun(_Asked):
    """Of an agent with no executor. The result is the exit code and the output."""

    def begin(self, owner: Any, /, code_blocks: Any, *_: Any, **__: Any) -> Step | None:
        is_inner = call_of(self.parent, CodeRun) is not None
        return None if is_inner else self.step_for("execute_code", code_blocks)

    def on_result(self, step: Step, result: Any) -> None:
        step.failed, step.output = result[0] != 0, result[1]

    def from_fallback(self, value: Any, exit_code: int = 0) -> Any:
        return exit_code, str(value)

    def from_note(self, note: str) -> Any:
        return self.from_fallback(note, exit_code=1)


class ExecutorRun(CodeRun):
    def on_result(self, step: Step, result: Any) -> None:
        step.failed, step.output = result.exit_code != 0, result.output

    def from_fallback(self, value: Any, exit_code: int = 0) -> Any:
        if hasattr(value, "exit_code"):
            return value
        return sys.modules["autogen.coding.base"].CodeResult(exit_code=exit_code, output=str(value))


def watch_executor(agent: Any) -> None:
    if (executor := agent.code_executor) is not None:
        _wrap_once(executor.__class__, "execute_code_blocks", _wrap_executor)


@lru_cache(maxsize=256)
def _wrap_once(kind: type, name: str, wrapper: kit.Wrapper) -> None:
    kit.wrap_methods(kind, {name: wrapper})


_wrap_executor = adapter.wrapper(ExecutorRun)


class _Uncompared(Step):
    __slots__ = ()
    compared = False


class _Replaced(Exception):
    """Carries a fallback's reply past AutoGen's cache, which would give it to later runs too."""


class ModelCall(kit.Model):
    def begin(self, client: Any, /, params: Any) -> Step | None:
        if self.parent is None or self.parent.kind == "model":  # one client around another
            return None
        name = str(params.get("model") or type(client).__name__)
        if is_selecting(self.parent):  # a speaker's name is neither news nor a repeat
            return _Uncompared(name, self.parent, self.kind, None, params.get("messages"))
        return self.new_step(name, params.get("messages"))

    def add_note(self, note: str) -> None:
        if not is_selecting(self.parent):
            params = self.kwargs.pop("params", None) or self.args[1]
            *earlier, last = params["messages"]
            last = {**last, "content": kit.with_note(last.get("content"), note)}
            self.args = self.owner, {**params, "messages": [*earlier, last]}

    def on_result(self, step: Step, result: Any) -> None:
        if isinstance(result, _Replaced):
            step.output = result.args
            return
        self.tokens += _field(_field(result, "usage"), "total_tokens") or 0
        choices = _field(result, "choices")
        message = _field(choices[0], "message") if choices else None
        if message is None:  # a client with a format of its own
            message = next(iter(self.owner.message_retrieval(result)), "")
        if _field(message, "tool_calls") or _field(message, "function_call"):
            step.output = None
        else:
            step.output = message if isinstance(message, str) else _field(message, "content") or ""

    def from_fallback(self, value: Any) -> Any:
        return _Replaced(value)


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else getattr(record, name, None)


def _wrap_client(original: Method) -> Method:
    watched = adapter.wrapper(ModelCall)(original)

    def create(*args: Any, **kwargs: Any) -> Any:
        try:
            result = watched(*args, **kwargs)
        except StallError as error:
            openai, step = sys.modules.get("openai"), current()
            if isinstance(error, TimeoutError) and openai and step and not kit.is_stopped(step):
                # The one timeout after which AutoGen goes on to the next client.
                raise openai.APITimeoutError(httpx.Request("POST", "")) from error
            raise
        if isinstance(result, _Replaced):
            raise result
        return result

    return create


def wrap_create(original: Method) -> Method:
    def create(wrapper: Any, /, **config: Any) -> Any:
        if (step := current()) is None:
            with kit.guarded("following an async turn"):
                step = turn_that_asks(config.get("agent"), config.get("messages"))
            if step is None:
                return original(wrapper, **config)
        with kit.guarded("watching a model client"):
            for client in clients_of(wrapper) or ():
                _wrap_once(client.__class__, "create", _wrap_client)
        token = CURRENT.set(step)
        try:
            return original(wrapper, **config)
        except _Replaced as replaced:
            return _response(*replaced.args)
        except TimeoutError as error:
            # AutoGen's own, after the last client. On its way to a loop it would lose its cause.
            if isinstance(ours := error.__cause__ and error.__cause__.__cause__, StallError):
                raise ours from None
            raise
        finally:
            CURRENT.reset(token)

    return create


def _response(reply: Any) -> Any:
    """As much of a completion as AutoGen and its users read."""
    reply = reply if isinstance(reply, dict) else str(reply)
    content = reply.get("content") if isinstance(reply, dict) else reply
    choice = SimpleNamespace(message=SimpleNamespace(content=content, tool_calls=None))
    return SimpleNamespace(choices=[choice], cost=0.0, message_retrieval_function=lambda _: [reply])


def streamed_text(_: object, /, *objects: Any, content: Any = None, **options: Any) -> str | None:
    """The token in an event of AG2's, or in what pyautogen prints while a model streams."""
    if call_of(current(), ModelCall) is None:
        return None
    text = objects[0] if objects and options.get("flush") else content
    return text if isinstance(text, str) else None
