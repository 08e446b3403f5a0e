"""Names for steps. CrewAI's own are prompts: a task's description, a role with inputs filled in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stallwatch.adapter import guarded
from stallwatch_crewai.marks import Tags, agents_of, watched
from stallwatch_crewai.private import seams

# For copied and restored agents, which forget how their role was written.
_roles: Tags[str] = Tags()


def role_of(agent: Any) -> str:
    """The role as it was written, with its `{placeholders}`."""
    written = _roles.get(agent) or seams.read(agent, "_original_role", "naming agents")
    if written is None and hasattr(agent, "_original_role"):
        written = agent.role  # nothing has been filled in yet
    return " ".join((written or "agent").split())


def task_name(task: Any, place: int) -> str:
    """`place` counts from 1 in the task's crew, and is 0 outside one."""
    if task.name and task.name != task.description:
        return str(task.name)
    return f"task {place}" if place else "task"


def tool_name(tool: Any) -> str:
    """CrewAI puts the server's command line or URL in front of an MCP tool's own name."""
    source = getattr(tool, "_original_tool", None) or tool
    return str(getattr(source, "original_tool_name", None) or tool.name)


def flow_name(flow: Any) -> str:
    """The flow of an agent's conversation is named by the agent's role, as filled in."""
    own = None if getattr(flow, "_standalone_agent", False) else flow.name
    return str(own or type(flow).__name__)


def wrap_copy(original: Callable[..., Any]) -> Callable[..., Any]:
    def copy(source: Any, *args: Any, **kwargs: Any) -> Any:
        made = original(source, *args, **kwargs)
        with guarded("following a copy"):
            if mark := watched.get(source):
                watched.set(made, mark)
            if hasattr(source, "role") and (role := role_of(source)) != source.role:
                _roles.set(made, role)
        return made

    return copy


def wrap_restore(original: Callable[..., Any]) -> Callable[..., Any]:
    def restore(crew: Any, *args: Any, **kwargs: Any) -> Any:
        with guarded("naming restored agents"):
            inputs = [(str(value), key) for key, value in (crew.checkpoint_inputs or {}).items()]
            inputs.sort(key=lambda pair: -len(pair[0]))
            for agent in agents_of(crew):
                role = agent.role
                for value, key in inputs:
                    role = role.replace(value, f"{{{key}}}") if value.strip() else role
                _roles.set(agent, role)
        return original(crew, *args, **kwargs)

    return restore
