"""Every place in AutoGen that is wrapped. A wrapper acts only in watched runs."""

from functools import partial
from operator import attrgetter
from typing import Any

from stallwatch.adapter import ASK, RESULT, AllOrNone, Compared
from stallwatch_autogen.agentchat import (
    calls,
    interventions,
    runtime,
    stopping,
    teams,
    turns,
    workers,
)
from stallwatch_autogen.agentchat.base import MANAGER, MCP, QUEUE, RUNTIME, TEAM, WORKER, adapter

__all__ = ["adapter", "attach", "install", "seams"]
seams, attach, install = adapter, adapter.attach, adapter.install

_AGENT = "autogen_agentchat.base._chat_agent:ChatAgent*"
_ASSISTANT = "autogen_agentchat.agents._assistant_agent:AssistantAgent"
_INCIDENTAL = {"id", "created_at", "models_usage", "context", "tool_calls", "results"}


def _role_and_content(message: Any) -> object:
    kind, content = message.type, message.content
    if kind == "AssistantMessage":
        return ASK if isinstance(content, list) else "assistant", content
    return RESULT if kind == "FunctionExecutionResultMessage" else "user", content


def _fields(message: Any) -> object:
    return [value for name, value in vars(message).items() if name not in _INCIDENTAL]


adapter.add(
    {
        "finding StallwatchIntervention": {f"{RUNTIME}.__init__": interventions.wrap_init},
        # With any of these missing, a run would look empty or never end.
        "watching sends and publishes": AllOrNone(
            {
                f"{RUNTIME}.send_message": runtime.wrap_send,
                f"{RUNTIME}.publish_message": runtime.wrap_publish,
                f"{RUNTIME}._process_send,_process_publish": runtime.wrap_delivery,
                f"{RUNTIME}.stop_when_idle": stopping.wrap_stop_when_idle,
                f"{QUEUE}._put": runtime.wrap_put,
                f"{QUEUE}._get": runtime.wrap_get,
                f"{QUEUE}.shutdown": runtime.wrap_shutdown,
                "autogen_core:BaseAgent*.on_message": runtime.wrap_on_message,
            }
        ),
        "ending stop_when after an abort": {f"{RUNTIME}.stop_when": stopping.wrap_stop_when},
        "watching agent factories": {f"{RUNTIME}._invoke_agent_factory": runtime.wrap_factory},
        "watching gRPC workers": AllOrNone(
            {
                f"{WORKER}.send_message": partial(runtime.wrap_send, track=workers.track),
                f"{WORKER}._send_message": workers.wrap_transmit,
                f"{WORKER}._process_request,_process_event": workers.wrap_arrival,
                f"{WORKER}._invoke_agent_factory": runtime.wrap_factory,
            }
        ),
        "watching teams": {
            f"{TEAM}*.run_stream": teams.TeamRun,
            f"{TEAM}*.reset,save_state,load_state": teams.Upkeep,
            f"{TEAM}*.pause,resume": teams.wrap_pause,
            f"{MANAGER}*.select_speaker": teams.SelectSpeaker,
            f"{MANAGER}*._apply_termination_condition": teams.CheckTermination,
        },
        "watching turns": {
            f"{_AGENT}.on_messages": turns.Turn,
            f"{_AGENT}.on_messages_stream": turns.StreamedTurn,
            f"{_ASSISTANT}._execute_tool_call": turns.wrap_tool_call,
        },
        "watching model calls": {
            "autogen_core.models:ChatCompletionClient*.create": calls.ModelCall,
            "autogen_core.models:ChatCompletionClient*.create_stream": calls.ModelStream,
        },
        "watching tools": {
            "autogen_core.tools:BaseTool*.run_json": calls.ToolCall,
            "?autogen_core.tools:BaseStreamTool*.run_json_stream": calls.ToolCall,
            "autogen_core.tools:FunctionTool.run": calls.wrap_function_tool,
            "autogen_core.tools:Workbench*.call_tool": calls.WorkbenchCall,
            "autogen_core.tools:Workbench*.start,list_tools": calls.WorkbenchSetup,
            f"{MCP}._workbench:McpWorkbench.stop": calls.wrap_workbench_stop,
            "autogen_core.code_executor:CodeExecutor*.execute_code_blocks": calls.CodeExecution,
        },
        "comparing values without their ids, times and usage": {
            "autogen_core:FunctionCall": Compared(attrgetter("name", "arguments")),
            "autogen_core.models:SystemMessage,UserMessage,AssistantMessage,"
            "FunctionExecutionResultMessage": Compared(_role_and_content, message=True),
            "autogen_core.models:CreateResult": Compared(attrgetter("content")),
            "autogen_core.models:FunctionExecutionResult": Compared(attrgetter("name", "content")),
            "autogen_agentchat.messages:BaseChatMessage,BaseAgentEvent": Compared(_fields, True),
            "autogen_agentchat.base:Response": Compared(attrgetter("chat_message")),
            "autogen_agentchat.base:TaskResult": Compared(attrgetter("messages")),
        },
    }
)
