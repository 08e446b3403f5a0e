"""The adapter, and the private attributes of AutoGen that it reads."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from stallwatch.adapter import Adapter

adapter = Adapter(
    "autogen", package="stallwatch_autogen", versions={"autogen-core": ">=0.5.7,<0.8"}
)
Method = Callable[..., Any]

RUNTIME = "autogen_core:SingleThreadedAgentRuntime"
QUEUE = "stallwatch_autogen.agentchat.runtime:RuntimeQueue"
WORKER = "autogen_ext.runtimes.grpc._worker_runtime:GrpcWorkerAgentRuntime"
MCP = "autogen_ext.tools.mcp"
_TEAMS = "autogen_agentchat.teams._group_chat"
TEAM = f"{_TEAMS}._base_group_chat:BaseGroupChat"
MANAGER = f"{_TEAMS}._base_group_chat_manager:BaseGroupChatManager"
TEAM_MESSAGES = f"{_TEAMS}._events"
_GRAPH = f"{_TEAMS}._graph._digraph_group_chat:GraphFlowManager"
_RERUN = "running a team again after an abort"

interventions_of = adapter.private(f"{RUNTIME}._intervention_handlers", "watching interventions")
dispatcher_of = adapter.private(f"{RUNTIME}._run_context", "explaining a runtime that is stopped")
deliveries_of = adapter.private(f"{RUNTIME}._background_tasks", "proving that a runtime is stuck")
queue_of = adapter.private(f"{RUNTIME}._message_queue", "watching sends and publishes")
envelopes_in = adapter.private(f"{QUEUE}._queue", "noticing discarded messages")
requests_of = adapter.private(f"{WORKER}._pending_requests", "finding deadlocks between workers")
actor_of = adapter.private(f"{MCP}._workbench:McpWorkbench._actor", "naming an MCP server")
actor_task_of = adapter.private(f"{MCP}._actor:McpSessionActor._actor_task", "naming an MCP server")
function_of = adapter.private("autogen_core.tools:FunctionTool._func", "following sync tools")
runtime_of = adapter.private(f"{TEAM}._runtime", "following a team's own messages")
output_of = adapter.private(f"{TEAM}._output_message_queue", "proving that a team is stuck")
speakers_of = adapter.private(f"?{MANAGER}._active_speakers", _RERUN)
turn_of = adapter.private(f"{MANAGER}._current_turn", _RERUN)
termination_of = adapter.private(f"{MANAGER}._termination_condition", _RERUN)
restart_of = adapter.private(f"?{_GRAPH}._reset_execution_state", _RERUN)
ready_of, remaining_of, edges_of = (
    adapter.private(f"?{_GRAPH}.{name}", "finding dead ends")
    for name in ("_ready", "_remaining", "_edges")
)


def is_a(value: object, name: str) -> bool:
    """`isinstance` for AutoGen's class of this name, whose package may not be imported."""
    bases = type(value).__mro__
    return any(base.__name__ == name and base.__module__.startswith("autogen_") for base in bases)


def chat(module: str) -> Any:
    """A module of AgentChat, which a program that uses only the core runtime doesn't have."""
    return import_module(f"autogen_agentchat.{module}")
