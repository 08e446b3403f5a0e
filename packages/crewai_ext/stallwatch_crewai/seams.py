"""Every place in CrewAI that is wrapped. A wrapper acts only on watched crews, flows and agents."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from crewai.agent.core import AgentExecutor  # type: ignore[attr-defined]

from stallwatch.adapter import (
    After,
    Before,
    Compared,
    Pause,
    Step,
    Wrapper,
    current,
    cut_off,
    inside,
    start_over,
)
from stallwatch_crewai import calls, crews, events, flows, marks, names, own_work, pool_jobs, values
from stallwatch_crewai.base import adapter

_CREW = "crewai.crew:Crew"
_AGENT = "crewai.agent.core:Agent"
_BASE_AGENT = "crewai.agents.agent_builder.base_agent:BaseAgent"
_FLOW = "crewai.flow.runtime:Flow"
_MEMORY = "crewai.memory.unified_memory:Memory"
_KNOWLEDGE = "crewai.knowledge.knowledge:Knowledge"
_TOOL_USAGE = "crewai.tools.tool_usage:ToolUsage"
_BUS = "crewai.events.event_bus:CrewAIEventsBus"
_EXECUTOR = f"{AgentExecutor.__module__}:AgentExecutor"  # it has moved within 1.15


def _first(act: Callable[[Step], object]) -> Wrapper:
    """Does something to the current step as the call begins."""
    return inside(lambda step, *args: nullcontext(act(step)))


def _back_off(seconds: float, *args: Any, **kwargs: Any) -> None:
    """The delay before CrewAI tries again after a provider's 429."""
    if (step := current()) is not None:
        step.excuse(seconds)


# From the import on: a copy that is made before any mark must keep its role's placeholders.
adapter.add(
    {
        "following copied and restored crews": {
            f"{_CREW}.copy": After(names.note_copy),
            f"{_BASE_AGENT}.copy": After(names.note_copy),
            f"{_CREW}._restore_runtime": Before(names.note_restore),
        }
    },
    at_once=True,
)
adapter.add(
    {
        "watching crews": {
            f"{_CREW}.kickoff,akickoff": crews.Kickoff,
            f"{_CREW}.kickoff_async": marks.HandOver,
            f"{_CREW}.replay": crews.Replay,
        },
        "watching tasks": {"crewai.task:Task._execute_core,_aexecute_core": crews.TaskRun},
        "abandoning async tasks": {"crewai.task:Task._execute_task_async": crews.task_thread},
        "watching agents": {
            f"{_BASE_AGENT}*.execute_task,aexecute_task": crews.AgentAtTask,
            f"{_AGENT}.kickoff": crews.SyncAgentKickoff,
            f"{_AGENT}.kickoff_async": crews.AgentKickoff,
            "crewai.lite_agent:LiteAgent.kickoff": crews.AgentKickoff,
        },
        "watching flows": {
            f"{_FLOW}.kickoff,kickoff_async": flows.FlowKickoff,
            f"{_FLOW}.resume_async": flows.FlowResume,
            f"{_FLOW}._execute_method": flows.executing,
        },
        "watching tools": {
            "crewai.tools.base_tool:BaseTool*.run,arun": calls.ToolRun,
            "crewai.tools.structured_tool:CrewStructuredTool.invoke,ainvoke": calls.ReActToolRun,
        },
        "watching model calls": {"crewai.llms.base_llm:BaseLLM*.call,acall": calls.ModelCall},
        "counting tokens and cached tool calls": {
            f"{_BUS}.emit": Before(events.read_event),
            f"{_TOOL_USAGE}._check_tool_repeated_usage": After(events.note_refusal),
        },
        "replacing an abandoned parallel tool call": {
            f"{_EXECUTOR}._execute_single_native_tool_call": pool_jobs.parallel_call
        },
        "watching memory": {
            f"{_MEMORY}.recall": own_work.named("memory recall"),
            f"{_MEMORY}.extract_memories": partial(own_work.saving, awaited=True),
            f"{_MEMORY}._encode_batch": own_work.saving,
        },
        "watching knowledge": {
            f"{_KNOWLEDGE}.add_sources,aadd_sources": own_work.named("knowledge load"),
            f"{_KNOWLEDGE}.query,aquery": own_work.named("knowledge search"),
        },
        "watching listeners": {
            f"{_BUS}._call_handlers": own_work.calling_listeners,
            f"{_BUS}._acall_handlers": own_work.calling_async_listeners,
        },
        "telling a list of inputs, and a converter's retries, from a loop": {
            f"{_CREW}.kickoff_for_each,kickoff_for_each_async,akickoff_for_each": inside(
                lambda step, *args: step.fanning_out()
            ),
            "crewai.utilities.converter:Converter.to_pydantic,ato_pydantic,to_json": _first(
                start_over
            ),
        },
        "reporting a loop that CrewAI cuts off": {
            f"{module}:handle_max_iterations_exceeded": _first(cut_off)
            for module in (AgentExecutor.__module__, "crewai.lite_agent")
        },
        "excusing human input": dict.fromkeys(
            [
                f"{_EXECUTOR}._handle_human_feedback,_ahandle_human_feedback",
                f"{_FLOW}.ask,_run_human_feedback_step",
                "crewai.hooks.tool_hooks:ToolCallHookContext.request_human_input",
                "crewai.hooks.llm_hooks:LLMCallHookContext.request_human_input",
            ],
            Pause(human=True),
        ),
        "excusing rate limits": {
            "crewai.utilities.rpm_controller:RPMController.check_or_wait": Pause(),
            "?crewai.llms.retry:get_retry_delay_seconds": After(_back_off),
        },
        "keeping our callback off a crew's agents, and out of its warnings": {
            "crewai.crews.utils:setup_agents": marks.without_our_callback,
            "crewai.types.callback:callable_to_string": marks.without_warning,
            "?crewai.types.callback:_is_non_roundtrippable": marks.without_warning,
        },
        "comparing values": {
            values.MethodInput: Compared(values.method_input),
            "crewai:Task": Compared(lambda task: (task.description, task.prompt_context)),
            "crewai:TaskOutput,CrewOutput": Compared(values.as_reply),
            "crewai.lite_agent_output:LiteAgentOutput": Compared(values.as_reply),
            "?crewai.tools.tool_failure:ToolFailure": Compared(lambda failure: failure.message),
        },
    }
)

seams, attach, install = adapter, adapter.attach, adapter.install
