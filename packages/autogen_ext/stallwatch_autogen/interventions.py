"""Intervention handlers: ours, which only marks its runtime, and the program's own, as steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autogen_core import DefaultInterventionHandler, DropMessage

from stallwatch.adapter import Mark, guarded, wrap_methods
from stallwatch_autogen import internals, marks
from stallwatch_autogen.letters import DELIVERING, Aside, Post, is_stopped

Method = Callable[..., Any]

_HOOKS = ("on_send", "on_publish", "on_response")
_wrapped: set[type] = {DefaultInterventionHandler}


class Marker(DefaultInterventionHandler):
    """Is taken out of the runtime's list.

    The hooks can't tell when a handler ends. Worse, the runtime gives each of them the original
    message and delivers what the last returns, so one that passes it on undoes another's rewrite.
    """

    mark: Mark


def _is_inert(handler: object) -> bool:
    """A subclass of ours may have hooks of its own."""
    kind = type(handler)
    return issubclass(kind, Marker) and all(getattr(kind, h) is getattr(Marker, h) for h in _HOOKS)


def _claim(post: Post, handlers: list[Any]) -> list[Any]:
    """Mark a runtime that has ours among these handlers. Returns those that it is to call."""
    marker = next((each for each in handlers if isinstance(each, Marker)), None)
    if marker is not None:
        marks.put_on(post.runtime, marker.mark)
    if handlers is not post.given and not any(map(_is_inert, handlers)):
        return handlers
    post.given, post.known = handlers, handlers[:]
    return [each for each in handlers if not _is_inert(each)]


def wrap_init(original: Method) -> Method:
    def init(self: Any, *args: Any, **options: Any) -> None:
        if handlers := options.get("intervention_handlers"):
            with guarded("reading the intervention handlers"):
                options["intervention_handlers"] = _claim(Post.of(self), handlers)
        original(self, *args, **options)

    return init


def review(post: Post) -> None:
    """Before a message is queued, since a program may change its list at any time."""
    changed = post.given != post.known
    handlers = post.given if changed else internals.intervention_handlers(post.runtime)
    if not changed and _wrapped.issuperset(map(type, handlers)):
        return
    handlers = _claim(post, handlers)
    internals.set_intervention_handlers(post.runtime, handlers)
    for kind in set(map(type, handlers)) - _wrapped:
        wrap_methods(kind, {"on_send": _wrap_hook, "on_publish": _wrap_hook})
        if not issubclass(kind, Marker):
            _wrapped.add(kind)


def _wrap_hook(original: Method) -> Method:
    """A hook can hang, ask a person, or drop the message."""

    async def hook(self: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        letter = DELIVERING.get()
        if letter is None or letter.parent is None or letter.post.intercepting:
            return await original(self, message, *args, **kwargs)
        step = Aside(type(self).__name__, letter.parent, "intervention")
        letter.post.intercepting = step.name
        result: Any = DropMessage
        try:
            with step:
                result = await original(self, message, *args, **kwargs)
        except BaseException:
            if not is_stopped(step):
                raise
            # No handler starts in a run that is stopped, and raising would hang `stop_when_idle`.
            result = message
        finally:
            letter.post.intercepting = None
            if result is DropMessage or isinstance(result, DropMessage):
                letter.finish()
        return result

    return hook
