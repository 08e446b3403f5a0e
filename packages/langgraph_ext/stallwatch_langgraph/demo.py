"""The hangs that `stallwatch demo` shows on LangGraph."""

from __future__ import annotations

import operator
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send

from stallwatch import Watchdog
from stallwatch.demo import MODULES, answer_to, charge_card, reviewer
from stallwatch_langgraph import StallwatchCallback


def hung_tool(watchdog: Watchdog) -> str:
    def clerk(state: MessagesState) -> dict[str, Any]:
        if (last := state["messages"][-1]).type == "tool":
            return {"messages": AIMessage(answer_to(str(last.content)))}
        call = {"name": "charge_card", "args": {"amount": 30}, "id": "1"}
        return {"messages": AIMessage("", tool_calls=[call])}

    builder = StateGraph(MessagesState).add_node(clerk).add_node(ToolNode([charge_card]))
    builder.add_edge(START, "clerk").add_conditional_edges("clerk", tools_condition)
    graph: Any = builder.add_edge("tools", "clerk").compile(name="billing")
    state = graph.invoke({"messages": "Pay it."}, {"callbacks": [StallwatchCallback(watchdog)]})
    return str(state["messages"][-1].content)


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
