"""Chats, turns and the choice of a speaker, as steps.

A chat of two agents is a recursion of `send` and `receive`. No wrapper stays on that stack, or a
long chat would reach Python's recursion limit sooner. Nor is a reply function ever wrapped:
agents hold those from their making, and programs replace or exclude them by identity.
"""

from collections.abc import Iterable
from functools import wraps
from typing import Any

from stallwatch import adapter as kit
from stallwatch.adapter import Step, call_of, current
from stallwatch_autogen.classic.base import Method, adapter, is_a, is_selecting
from stallwatch_autogen.classic.calls import watch_executor

_HUMAN = dict.fromkeys(("get_human_input", "a_get_human_input"), kit.Pause(human=True))
_STOPPED = "[stallwatch] The call was stopped. It may or may not have taken effect."


def _parties(agents: Iterable[Any]) -> list[Any]:
    """These agents, and the group chats that they manage with all their members."""
    parties = list(agents)
    for group in [each.groupchat for each in parties if is_a(each, "GroupChatManager")]:
        parties += [group, *group.agents]
    return parties


class Chat(kit.Entry):
    kind = "chat"
    merges = False  # an agent starts its nested chats in its own turn

    def find_mark(self, agent: Any, /, recipient: Any = None, *_: Any, **__: Any) -> Any:
        return self._mark_among([agent, recipient])

    def _mark_among(self, agents: Iterable[Any]) -> kit.Mark | None:
        self.parties = _parties(agents)
        return next(filter(None, map(self.marks.get, self.parties)), None)

    def begin(self, *_: Any, message: Any = None, **__: Any) -> Step | None:
        if is_selecting(self.parent):
            return None
        managers = (each.name for each in self.parties[:2] if is_a(each, "GroupChatManager"))
        self.owner = None  # or the agent's turns would merge with its chat
        return self.new_step(next(managers, "chat"), message)

    def on_result(self, step: Step, result: Any) -> None:
        step.output = getattr(result, "summary", None)

    def after_abort(self, step: Step) -> None:
        """Model APIs refuse a history with an unanswered tool call, so the chat couldn't go on."""
        for party in self.parties:
            if is_a(party, "GroupChat"):
                _answer_calls(party.messages)
            for other, history in list(getattr(party, "chat_messages", {}).items()):
                if any(other is each for each in self.parties):
                    _answer_calls(history)


def _answer_calls(history: list[dict[str, Any]]) -> None:
    if history and (asked := history[-1].get("tool_calls")):
        answer = {"role": "tool", "content": _STOPPED}
        answers = [{**answer, "tool_call_id": call.get("id")} for call in asked]
        history.append({**answer, "tool_responses": answers})


class Sequence(Chat):
    """`initiate_chats`, as an agent's method or as a function."""

    def find_mark(self, *args: Any, **kwargs: Any) -> Any:
        queue = kwargs["chat_queue"] if "chat_queue" in kwargs else args[-1]
        agents = (chat.get(role) for chat in queue for role in ("sender", "recipient"))
        return self._mark_among([self.owner, *agents])

    def begin(self, *_: Any, **__: Any) -> Step:
        self.owner = None
        return self.new_step("chats")


class Delivery(Chat):
    """A `send` from outside a chat, and all the replies that follow it."""

    def find_mark(self, *args: Any, **kwargs: Any) -> Any:
        self.given = dict(zip(("agent", "message", "sender", "request_reply"), args, strict=False))
        self.given.update(kwargs)
        return self._mark_among([self.owner, self.given.get("sender")])

    def begin(self, *_: Any, **__: Any) -> Step | None:
        wants_reply = self.given.get("request_reply") is not False
        return super().begin(message=self.given.get("message")) if wants_reply else None


class OutsideRuns:
    """Stands for `receive`. It hands out AutoGen's own method, unless the call can start a run."""

    def __init__(self, original: Method) -> None:
        self.original = original
        self.watched = wraps(original)(adapter.wrapper(Delivery)(original))

    def __get__(self, agent: object, kind: type | None = None) -> Any:
        outside = agent is not None and current() is None
        marked = outside and (adapter.everything or adapter.marks.get(agent))
        return (self.watched if marked else self.original).__get__(agent, kind)


class Turn(kit.Work):
    kind = "turn"
    starts_runs = True

    def begin(
        self, agent: Any, /, messages: Any = None, sender: Any = None, *_: Any, **__: Any
    ) -> Any:
        if is_selecting(self.parent):
            return None
        if messages is None:
            messages = agent.chat_messages.get(sender)
        self.message = message = messages[-1] if messages else None
        # In a group chat the sender is the manager, and the message has its author's name.
        self.asker = (message or {}).get("name") or getattr(sender, "name", None)
        if is_a(agent, "GroupChatManager"):  # its turn is the whole of its chat
            self.repeatable = False  # type: ignore[misc]
            return None if call_of(self.parent, Chat) else self.new_step(agent.name, message)
        if agent.human_input_mode != "NEVER":
            _excuse_prompts(agent)
        watch_executor(agent)
        return self.new_step(agent.name, kit.State(message), agent=agent.name)

    def run_id(self, input: Any) -> Any:
        return super().run_id(self.message)

    def on_result(self, step: Step, result: Any) -> None:
        content = result.get("content") if isinstance(result, dict) else result
        step.output = {"role": "assistant", "content": content}


def _excuse_prompts(agent: Any) -> None:
    """Programs put a prompt of their own in a subclass, on AutoGen's class or on one agent."""
    kit.wrap_methods(type(agent), _HUMAN)
    for name, pause in _HUMAN.items():
        if (own := vars(agent).get(name)) is not None and not hasattr(own, "_stallwatch_pause"):
            vars(agent)[name] = paused = wraps(own)(pause(own))
            vars(paused)["_stallwatch_pause"] = True


class SelectSpeaker(kit.Internal):
    """Its model is asked in a chat of two agents that AutoGen makes up, which are no steps."""

    kind = "selection"
    repeatable = True

    def begin(self, group: Any, /, *_: Any, **__: Any) -> Step:
        return self.new_step("select_speaker")

    def from_fallback(self, value: Any) -> Any:
        return self.owner.agent_by_name(value) if isinstance(value, str) else value
