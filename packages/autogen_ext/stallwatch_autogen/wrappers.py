"""Every place in AutoGen that is wrapped. A wrapper acts only in watched runs."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

from stallwatch.adapter import Wrapper, as_stream, for_each_subclass, wrap_methods
from stallwatch_autogen import calls, interventions, marks, runtime, teams, turns, values, workers
from stallwatch_autogen.families import as_step, belongs_to
from stallwatch_autogen.internals import seams

_RUNTIME = "autogen_core:SingleThreadedAgentRuntime"
_QUEUE = "autogen_core._queue:Queue"

# With any of these missing, a run would look empty or never end, so it is all or none.
_MESSAGES: dict[str, Wrapper] = {
    f"{_RUNTIME}.send_message": runtime.wrap_send,
    f"{_RUNTIME}.publish_message": runtime.wrap_publish,
    f"{_RUNTIME}._process_send": runtime.wrap_delivery,
    f"{_RUNTIME}._process_publish": runtime.wrap_delivery,
    f"{_RUNTIME}.stop_when_idle": runtime.wrap_stop_when_idle,
    f"{_QUEUE}._put": runtime.wrap_put,
    f"{_QUEUE}._get": runtime.wrap_get,
    f"{_QUEUE}.shutdown": runtime.wrap_shutdown,
}

# A base class -> the feature, and the methods to wrap in it and in all its subclasses.
_FAMILIES: dict[str, tuple[str, dict[str, Wrapper]]] = {
    "autogen_core.models:ChatCompletionClient": (
        "watching model calls",
        {"create": as_step(calls.model_step), "create_stream": as_stream(calls.model_stream)},
    ),
    "autogen_core.tools:BaseTool": ("watching tools", {"run_json": as_step(calls.tool_step)}),
    "autogen_core.tools:BaseStreamTool": (
        "watching streaming tools",
        {"run_json_stream": as_stream(calls.tool_stream)},
    ),
    "autogen_core.tools:Workbench": ("watching workbenches", {"call_tool": calls.wrap_workbench}),
    "autogen_core.code_executor:CodeExecutor": (
        "watching code execution",
        {"execute_code_blocks": as_step(calls.code_step)},
    ),
    "autogen_agentchat.base:ChatAgent": (
        "watching turns",
        {
            "on_messages": as_step(turns.turn_step),
            "on_messages_stream": as_stream(turns.turn_stream),
        },
    ),
    "autogen_agentchat.teams:BaseGroupChat": (
        "watching teams",
        {
            "run_stream": as_stream(teams.run_stream),
            "pause": teams.wrap_pause(teams.TeamRun.suspend),
            "resume": teams.wrap_pause(teams.TeamRun.resume),
        },
    ),
}


def _wrap_component(kind: type) -> None:
    for place, (_, wrappers) in _FAMILIES.items():
        if belongs_to(kind, place.partition(":")[2]):
            wrap_methods(kind, wrappers)
    if kind.__name__ == "FunctionTool" and belongs_to(kind, "FunctionTool"):
        wrap_methods(kind, {"run": calls.wrap_function_tool})


@cache
def attach() -> None:
    """Wrap what is imported, and the rest as it comes. Loads nothing beyond `autogen_core`."""
    values.register_core()
    seams.wrap(f"{_RUNTIME}.__init__", "finding StallwatchIntervention", interventions.wrap_init)
    feature = "watching sends and publishes"
    agents = seams.get("autogen_core:BaseAgent", feature)
    if all([agents, *(seams.get(place, feature) for place in _MESSAGES)]):
        wrap_methods(agents, {"on_message": runtime.wrap_on_message})
        for place, wrapper in _MESSAGES.items():
            del seams.found[place]
            seams.wrap(place, feature, wrapper)
    seams.wrap(
        f"{_RUNTIME}._invoke_agent_factory", "watching custom agent classes", runtime.wrap_factory
    )
    if components := seams.get("autogen_core:ComponentBase", "watching teams, tools and models"):
        for_each_subclass(components, _wrap_component)
    if runtimes := seams.get("autogen_core:AgentRuntime", "watching gRPC workers"):
        for_each_subclass(runtimes, workers.wrap_runtime)


def probe() -> None:
    """Put the wrappers in place, watching nothing, and check each of them for `seams.found`."""
    attach()
    for place, (feature, wrappers) in _FAMILIES.items():
        if find_spec(place.partition(".")[0]) is not None:
            for method in wrappers:
                seams.get(f"{place}.{method}", feature)


def install() -> None:
    """Watch every runtime, team and chat agent in this process, with the default watchdog."""
    attach()
    marks.watch_everything = True
