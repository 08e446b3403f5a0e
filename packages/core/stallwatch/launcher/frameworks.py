"""The agent frameworks that a program may import: those with an adapter, and those without."""

from __future__ import annotations

import os
import sys

# By a module that only the framework has: `agents` is also what many call their own package.
# An adapter for one of these, from any distribution, takes it off the list.
WITHOUT_ADAPTER = {
    "ag2": "AG2 1.x",
    "agents.run_context": "the OpenAI Agents SDK",
    "agno.agent": "Agno",
    "atomic_agents": "Atomic Agents",
    "beeai_framework": "BeeAI",
    "camel.agents": "CAMEL",
    "claude_agent_sdk": "the Claude Agent SDK",
    "dspy": "DSPy",
    "google.adk": "Google ADK",
    "haystack.components.agents": "Haystack",
    "langroid": "Langroid",
    "llama_index.core.agent": "LlamaIndex",
    "metagpt": "MetaGPT",
    "pydantic_ai": "Pydantic AI",
    "semantic_kernel": "Semantic Kernel",
    "smolagents": "smolagents",
    "strands.agent": "Strands Agents",
}

_SECTION = b"[stallwatch.adapters]"
_found: dict[str, list[str]] = {}  # by folder


def with_adapter() -> list[str]:
    """The names of the entry points in the group `stallwatch.adapters`: the modules to wait for.

    `importlib.metadata` takes several times as long as Python's own start to say the same, and
    loads `socket` and `threading`. It has the last word once a framework is there.
    """
    folders = [folder for folder in sys.path if isinstance(folder, str)]
    for folder in folders:
        if folder not in _found:
            _found[folder] = _declared_in(folder)
    return [name for folder in folders for name in _found[folder]]


def _declared_in(folder: str) -> list[str]:
    try:
        distributions = [name for name in os.listdir(folder or ".") if name.endswith("-info")]
    except Exception:  # this runs inside the program's import, which no error of ours may fail
        return []
    names = []
    for distribution in distributions:
        try:
            with open(os.path.join(folder, distribution, "entry_points.txt"), "rb", 0) as file:
                section = file.read().partition(_SECTION)[2].partition(b"\n[")[0]
        except Exception:
            continue
        lines = section.decode(errors="replace").splitlines()
        names += [line.partition("=")[0].strip() for line in lines if "=" in line]
    return names
