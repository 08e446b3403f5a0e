"""Every place in Agent Framework that is wrapped. A wrapper acts only in watched runs."""

from operator import attrgetter
from typing import Any

from stallwatch.adapter import ASK, RESULT, UNKNOWN, Compared
from stallwatch_autogen.framework import calls, workflows
from stallwatch_autogen.framework.base import CONTEXT, FLOWS, WORKFLOW, adapter

seams, attach, install = adapter, adapter.attach, adapter.install

_TYPES = "agent_framework._types"


def _role_and_content(message: Any) -> object:
    contents = message.contents
    if asked := [each for each in contents if each.type == "function_call"]:
        return ASK, asked
    if contents and contents[-1].type == "function_result":
        return RESULT, contents[-1]
    is_text = all(each.type in ("text", "text_reasoning") for each in contents)
    return message.role, message.text if is_text else contents


def _content(content: Any) -> object:
    if content.type == "function_call":
        return content.name, content.arguments
    if content.type == "function_result":
        is_text = all(each.type == "text" for each in content.items or ())
        return content.result if is_text else content.items
    return next((each for each in (content.text, content.uri) if each is not None), UNKNOWN)


adapter.add(
    {
        "watching agents": {"?agent_framework._agents:BaseAgent*.run": calls.AgentRun.wrap},
        "watching model calls": {
            "agent_framework._clients:BaseChatClient*._inner_get_response": calls.ModelCall.wrap
        },
        "watching tools": {
            "agent_framework._tools:_auto_invoke_function": calls.ToolCall,
            "agent_framework._tools:FunctionTool.invoke": calls.DirectToolCall,
        },
        "watching workflows": {
            f"{WORKFLOW}._run_core": workflows.wrap_run,
            f"{FLOWS}._executor:Executor._find_handler": workflows.wrap_find_handler,
            f"{CONTEXT}.send_message,yield_output,request_info,add_event": workflows.wrap_sending,
        },
        "watching functional workflows": {
            f"{FLOWS}._functional:FunctionalWorkflow._run_core": workflows.wrap_run,
            f"{FLOWS}._functional:StepWrapper.__call__": workflows.StepCall,
        },
        "comparing values without their ids, times and usage": {
            f"{_TYPES}:Message": Compared(_role_and_content, message=True),
            f"{_TYPES}:Content": Compared(_content),
            f"{_TYPES}:AgentResponse,ChatResponse": Compared(attrgetter("messages")),
            f"{FLOWS}._agent_executor:AgentExecutorResponse": Compared(
                attrgetter("agent_response")
            ),
        },
    }
)
