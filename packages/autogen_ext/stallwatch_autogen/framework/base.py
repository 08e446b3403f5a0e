"""The adapter, and the private attributes of Agent Framework that it reads."""

from collections.abc import Callable
from typing import Any

from agent_framework import MiddlewareTermination
from agent_framework.exceptions import UserInputRequiredException

from stallwatch.adapter import Adapter

adapter = Adapter(
    "Agent Framework",
    package="stallwatch_autogen",
    versions={"agent-framework-core": ">=1.26,<2"},
    control_flow=(MiddlewareTermination, UserInputRequiredException),
)
Method = Callable[..., Any]

FLOWS = "agent_framework._workflows"
WORKFLOW = f"{FLOWS}._workflow:Workflow"
CONTEXT = f"{FLOWS}._workflow_context:WorkflowContext"
_JOIN = f"{FLOWS}._edge_runner:FanInEdgeRunner"
_QUEUES = f"{FLOWS}._runner_context:InProcRunnerContext"
_RERUN = "running a workflow again after an abort"

runner_of = adapter.private(f"{WORKFLOW}._runner", "finding dead ends")
edge_runners_of = adapter.private(f"{FLOWS}._runner:RunnerImpl._edge_runners", "finding dead ends")
superstep_of = adapter.private(
    f"{FLOWS}._runner:RunnerImpl._iteration", "telling a fan-out from a loop"
)
edges_of = adapter.private(f"{_JOIN}._edges", "finding dead ends")
arrivals_of = adapter.private(f"{_JOIN}._buffer", "finding dead ends")
messages_of = adapter.private(f"{_QUEUES}._messages", _RERUN)
events_of = adapter.private(f"{_QUEUES}._event_queue", _RERUN)
state_of = adapter.private(f"{CONTEXT}._state", "telling a loop from progress")
writes_of = adapter.private(f"{FLOWS}._state:State._pending", "telling a loop from progress")
