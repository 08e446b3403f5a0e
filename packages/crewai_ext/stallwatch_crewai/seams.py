"""Every place in CrewAI that is wrapped. A wrapper acts only on watched crews, flows and agents."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from stallwatch.adapter import Wrapper, for_each_subclass, guarded, inside, wrap_methods
from stallwatch_crewai import (
    calls,
    crews,
    flows,
    marks,
    names,
    pauses,
    private,
    rejoin,
    runs,
    values,
)
from stallwatch_crewai.private import seams
from stallwatch_crewai.shells import as_scope

__all__ = ["attach", "install", "seams"]


_CREW = "crewai.crew:Crew"
_TASK = "crewai.task:Task"
_AGENT = "crewai.agent.core:Agent"
_BASE_AGENT = "crewai.agents.agent_builder.base_agent:BaseAgent"
_EXECUTOR = "crewai.agents.agent_executor:AgentExecutor"
_FLOW = "crewai.flow.runtime:Flow"
_TOOL = "crewai.tools.structured_tool:CrewStructuredTool"

_COPIES = "following copied and restored crews"

_human = inside(pauses.asking)

_WRAPPERS: dict[str, dict[str, Wrapper]] = {
    "watching crews": {
        f"{_CREW}.kickoff": partial(as_scope, crews.crew_step),
        f"{_CREW}.kickoff_async": partial(as_scope, runs.note_caller),
        f"{_CREW}.akickoff": partial(as_scope, crews.crew_step),
        f"{_CREW}.replay": partial(as_scope, crews.replay_step),
    },
    "telling a list of inputs from a loop": {
        f"{_CREW}.{name}": inside(crews.for_each)
        for name in ("kickoff_for_each", "kickoff_for_each_async", "akickoff_for_each")
    },
    "watching tasks": {
        f"{_TASK}._execute_core": crews.wrap_task,
        f"{_TASK}._aexecute_core": crews.wrap_task,
    },
    "abandoning async tasks": {f"{_TASK}._execute_task_async": crews.wrap_task_thread},
    "watching an agent's own kickoff": {
        f"{_AGENT}.kickoff": crews.wrap_agent_kickoff,
        f"{_AGENT}.kickoff_async": crews.wrap_agent,
    },
    "watching flows": {
        f"{_FLOW}.kickoff": partial(as_scope, flows.flow_step),
        f"{_FLOW}.kickoff_async": partial(flows.wrap_flow, flows.flow_step),
        f"{_FLOW}.resume_async": partial(flows.wrap_flow, flows.resume_step),
    },
    "watching a flow's methods": {f"{_FLOW}._execute_method": flows.wrap_method},
    "watching ReAct tools": {
        f"{_TOOL}.invoke": partial(calls.wrap_call, calls.structured_tool_step),
        f"{_TOOL}.ainvoke": partial(calls.wrap_call, calls.structured_tool_step),
    },
    "finding loops of cached tool calls": {
        "crewai.agents.agent_executor:check_repeated_tool_call": calls.wrap_tool_result,
    },
    "replacing an abandoned parallel tool call": {
        f"{_EXECUTOR}._execute_single_native_tool_call": rejoin.wrap_parallel_tool,
    },
    "telling a converter's retries from loops": {
        f"crewai.utilities.converter:Converter.{name}": inside(calls.starting_over)
        for name in ("to_pydantic", "ato_pydantic", "to_json")
    },
    "counting tokens as progress": {
        "crewai.events.event_bus:publish_stream_event": calls.wrap_event,
    },
    "excusing human input": {
        f"{_EXECUTOR}._handle_human_feedback": _human,
        f"{_EXECUTOR}._ahandle_human_feedback": _human,
        f"{_FLOW}.ask": _human,
        f"{_FLOW}._run_human_feedback_step": _human,
        "crewai.hooks.tool_hooks:ToolCallHookContext.request_human_input": _human,
        "crewai.hooks.llm_hooks:LLMCallHookContext.request_human_input": _human,
    },
    "excusing rate limits": {
        "crewai.utilities.rpm_controller:RPMController.check_or_wait": inside(pauses.rate_limited),
        "crewai.llms.retry:get_retry_delay_seconds": pauses.wrap_backoff,
    },
    _COPIES: {
        f"{_CREW}.copy": names.wrap_copy,
        f"{_BASE_AGENT}.copy": names.wrap_copy,
        f"{_CREW}._restore_runtime": names.wrap_restore,
    },
    "keeping a crew's callback off its agents": {
        "crewai.crews.utils:setup_agents": marks.wrap_agent_setup,
    },
    "silencing the checkpoint warning": {
        "crewai.types.callback:callable_to_string": marks.wrap_checkpoint_check,
    },
}

# Methods that subclasses override, the user's among them: (feature, methods, wrapper).
_FAMILIES: dict[str, tuple[str, tuple[str, ...], Wrapper]] = {
    _BASE_AGENT: ("watching delegations", ("execute_task", "aexecute_task"), crews.wrap_execute),
    "crewai.tools.base_tool:BaseTool": (
        "watching tools",
        ("run", "arun"),
        partial(calls.wrap_call, calls.tool_step),
    ),
    "crewai.llms.base_llm:BaseLLM": (
        "watching model calls",
        ("call", "acall"),
        partial(calls.wrap_call, calls.model_step),
    ),
}


def _wrap_family(base: Any, methods: tuple[str, ...], wrapper: Wrapper) -> None:
    """Wrap the methods in each subclass, present and future. Providers are imported on demand."""

    wrap = partial(wrap_methods, wrappers=dict.fromkeys(methods, wrapper))
    wrap(base)
    for_each_subclass(base, wrap)


def follow_copies() -> None:
    """From the import on: a copy that is made before any mark must keep its role's placeholders."""
    seams.wrap_all({_COPIES: _WRAPPERS[_COPIES]})


def attach_lite_agent(module: object = None) -> None:
    seams.wrap(f"{marks.LITE_AGENT}:LiteAgent.kickoff", "watching a LiteAgent", crews.wrap_agent)


@cache
def attach() -> None:
    """Put the wrappers in place. Nothing is watched by that alone."""
    values.register()
    for look_up in (private.event_scopes, private.condition_events, private.tool_call_info):
        look_up()
    seams.wrap_all(_WRAPPERS)
    for place, (feature, methods, wrapper) in _FAMILIES.items():
        if present := tuple(name for name in methods if seams.get(f"{place}.{name}", feature)):
            with guarded(feature):
                _wrap_family(seams.get(place, feature), present, wrapper)


def install() -> None:
    """Watch every crew, flow and agent in this process, with the default watchdog."""
    import wrapt

    attach()
    wrapt.register_post_import_hook(attach_lite_agent, marks.LITE_AGENT)
    runs.watch_everything = True
