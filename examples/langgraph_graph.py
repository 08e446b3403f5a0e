"""Five branches look up five cities, and one hangs. stallwatch reports it and runs it again."""

import operator
import threading
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Send

from stallwatch import Watchdog
from stallwatch_langgraph import StallwatchCallback

CITIES = ["Accra", "Lima", "Oslo", "Pune", "Quito"]
asked = set()


class State(TypedDict):
    forecasts: Annotated[list[str], operator.add]


def forecast(city):
    if city == "Oslo" and city not in asked:
        asked.add(city)
        threading.Event().wait()  # a reply that never comes
    return {"forecasts": [f"{city}: sunny"]}


builder = StateGraph(State).add_node(forecast)
builder.add_conditional_edges(START, lambda _: [Send("forecast", city) for city in CITIES])
graph = builder.compile(name="weather")

watchdog = Watchdog(stall_after="2s", on_stall="retry")
print(graph.invoke({"forecasts": []}, {"callbacks": [StallwatchCallback(watchdog)]}))
