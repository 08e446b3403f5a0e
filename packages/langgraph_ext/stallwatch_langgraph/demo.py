"""The hang that `stallwatch demo` shows on LangGraph."""

from __future__ import annotations

import operator
from typing import Annotated, Any, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Send

from stallwatch import Watchdog
from stallwatch.demo import MODULES, reviewer
from stallwatch_langgraph import StallwatchCallback


class Reviews(TypedDict):
    reviewed: Annotated[list[str], operator.add]


def five_workers(watchdog: Watchdog) -> list[str]:
    review = reviewer()

    def node(state: Any) -> Reviews:
        return {"reviewed": [review(state["module"])]}

    builder = StateGraph(Reviews).add_node("review", node)
    builder.add_conditional_edges(START, lambda _: [Send("review", {"module": m}) for m in MODULES])
    graph = builder.compile(name="code-review")
    state = graph.invoke({"reviewed": []}, {"callbacks": [StallwatchCallback(watchdog)]})
    return list(state["reviewed"])
