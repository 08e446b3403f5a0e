"""Names for steps: only the part that the user chose.

CrewAI's own names hold prompts, kickoff inputs, command lines and URLs.
"""

from typing import Any

from stallwatch.adapter import Tags
from stallwatch_crewai.base import adapter
from stallwatch_crewai.marks import agents_of

_original_role = adapter.private(
    "crewai.agents.agent_builder.base_agent:BaseAgent._original_role", "naming agents"
)
_original_tool = adapter.private(
    "crewai.tools.structured_tool:CrewStructuredTool._original_tool", "naming ReAct tools"
)
_roles: Tags[str] = Tags()  # for copied and restored agents, which forget how theirs was written


def role_of(agent: Any) -> str:
    """The role as it was written, with its `{placeholders}`."""
    written = _roles.get(agent) or _original_role(agent)
    if written is None and hasattr(agent, "_original_role"):
        written = agent.role  # nothing has been filled in yet
    return " ".join((written or "agent").split())


def task_name(task: Any, place: int) -> str:
    """`place` counts from 1 in the task's crew, and is 0 outside one."""
    if task.name and task.name != task.description:
        return str(task.name)
    return f"task {place}" if place else "task"


def source_of(tool: Any) -> Any:
    """The user's tool behind the structured one that CrewAI has made of it."""
    return (hasattr(tool, "invoke") and _original_tool(tool)) or tool


def tool_name(tool: Any) -> str:
    """CrewAI puts the server's command line or URL in front of an MCP tool's own name."""
    return str(getattr(source_of(tool), "original_tool_name", None) or tool.name)


def flow_name(flow: Any) -> str:
    """CrewAI's own flow for a conversation is named by the agent's role, as filled in."""
    is_crewais = type(flow).__module__ == "crewai.agent.conversation"
    return type(flow).__name__ if is_crewais or not flow.name else str(flow.name)


def note_copy(made: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    if mark := adapter.marks.get(source):
        adapter.marks.set(made, mark)
    if hasattr(source, "role") and (role := role_of(source)) != source.role:
        _roles.set(made, role)


def note_restore(crew: Any, *args: Any, **kwargs: Any) -> None:
    """A checkpoint has the roles as filled in, and the inputs that they were filled with."""
    inputs = [(str(value), key) for key, value in (crew.checkpoint_inputs or {}).items()]
    for agent in agents_of(crew):
        role = agent.role
        for value, key in sorted(inputs, key=lambda pair: -len(pair[0])):
            role = role.replace(value, f"{{{key}}}") if value.strip() else role
        _roles.set(agent, role)
