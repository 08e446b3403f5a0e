"""What counts as a change in CrewAI's values: not the ids and the token counts that it makes."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from crewai import CrewOutput, Task, TaskOutput
from crewai.flow.async_feedback import HumanFeedbackPending
from crewai.flow.flow import Flow
from crewai.lite_agent_output import LiteAgentOutput
from crewai.tools.tool_failure import ToolFailure

from stallwatch.adapter import CONTROL_FLOW, State, compare_by

MAX_KEYS = 500  # more than a fingerprint takes, so a larger state counts as changed

_FLOWS_OWN = frozenset({*Flow.model_fields, *Flow.__private_attributes__})


class MethodInput(State):
    """A fallback gets what the method listened to, or else the state. Both are compared."""

    __slots__ = ("args", "flow")

    def __init__(self, flow: Any, args: tuple[Any, ...]) -> None:
        super().__init__(args[0] if args else flow.state)
        self.flow, self.args = flow, args


def _method_input(given: MethodInput) -> object:
    flow = given.flow
    state = flow.state
    if not isinstance(state, Mapping):
        state = {**vars(state), **(getattr(state, "__pydantic_extra__", None) or {})}
    fields = {key: value for key, value in islice(state.items(), MAX_KEYS) if key != "id"}
    return given.args, State(fields), _counters(flow)


def _counters(flow: Any) -> list[object]:
    """Some flows keep their place in attributes of their own, beside clients and models."""
    attributes = {**vars(flow), **(flow.__pydantic_private__ or {})}
    return [
        (len(value), value[-1:]) if isinstance(value, list) else value
        for name, value in attributes.items()
        if name not in _FLOWS_OWN and isinstance(value, int | float | str | list | dict | set)
    ]


def register() -> None:
    compare_by(MethodInput, _method_input)
    compare_by(Task, lambda task: (task.description, task.prompt_context))
    compare_by(ToolFailure, lambda failure: failure.message)
    for kind in (TaskOutput, CrewOutput, LiteAgentOutput):
        compare_by(kind, lambda output: output.raw)
    CONTROL_FLOW.add(HumanFeedbackPending)
