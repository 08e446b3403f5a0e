"""What CrewAI's events add to the steps: tokens, usage, and the tool calls that run no tool.

CrewAI answers cached, refused and unknown calls itself. A loop can consist of those
alone, so each is made a step that ends at once.
"""

from typing import Any

from crewai.utilities.string_utils import sanitize_tool_name

from stallwatch.adapter import Step, current, is_stopped
from stallwatch_crewai.base import adapter
from stallwatch_crewai.calls import Request, ToolRun, request
from stallwatch_crewai.names import tool_name

# How the text starts that CrewAI adds to every third result in the ReAct format.
_REMINDER = "\n\n\nYou ONLY have access to the following tools"


def read_event(bus: Any, source: Any, event: Any) -> None:
    """Every event passes here, on the thread that emits it."""
    if (step := current()) is None:
        return
    match event.type:
        case "llm_stream_chunk" | "llm_thinking_chunk":
            step.streamed(event.chunk)
        case "llm_call_completed" if usage := getattr(event, "usage", None):
            step.count_tokens(usage.get("total_tokens") or usage.get("totalTokens") or 0)
        case "tool_usage_started":
            request.set(Request(id(step)))
        case "tool_usage_finished" if (asked := request.get(None)) and asked.asker == id(step):
            if not asked.served:
                _note_answer(step, event.tool_name, event.tool_args, event.output)


def note_refusal(refused: bool, usage: Any, calling: Any) -> None:
    """In the ReAct format, CrewAI refuses the call that it has just made, and emits no event."""
    if refused and (step := current()):
        _note_answer(step, calling.tool_name, calling.arguments, "refused as a repeat")


def _note_answer(step: Step, asked: str, arguments: Any, answer: Any) -> None:
    if step.origin and hasattr(step.origin.owner, "role") and not is_stopped(step):
        agent, wanted = step.origin.owner, sanitize_tool_name(asked)
        tools = getattr(getattr(agent, "agent_executor", None), "tools", None) or agent.tools or ()
        tool = next((each for each in tools if sanitize_tool_name(each.name) == wanted), None)
        _answer(tool, arguments, answer)


class Answered(ToolRun):
    def begin(self, tool: Any, /, *args: Any, **kwargs: Any) -> Step:
        """A name that the model made up is its output, and so private."""
        return self.new_step(tool_name(tool) if tool else "unknown tool", args[0])


@adapter.wrapper(Answered)
def _answer(tool: Any, arguments: Any, answer: Any) -> Any:
    return answer.partition(_REMINDER)[0] if isinstance(answer, str) else answer
