"""A graph that a node hands to a thread pool, waiting for it or not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest

from support import PATIENCE
from support.graphs import config, line_of


class State(TypedDict, total=False):
    page: int


@pytest.mark.parametrize("marked", [False, True])
def test_graphs_that_a_node_waits_for_are_its_progress(simulate, marked):
    dog = simulate(stall_after=10, on_stall="abort")

    def read(state):
        dog.advance(6, tick=3)
        return {"page": state["page"] + 1}

    def spread(state):
        inner, options = line_of(State, read), config(dog) if marked else None
        with ThreadPoolExecutor(1) as pool:
            pages = pool.map(lambda page: inner.invoke({"page": page}, options)["page"], range(4))
            return {"page": sum(pages)}

    assert line_of(State, spread).invoke({}, config(dog)) == {"page": 10}
    assert dog.opened == []


def test_a_marked_graph_that_outlives_the_run_stays_watched(simulate):
    dog, started, release = simulate(stall_after=10), threading.Event(), threading.Event()

    def index(state):
        started.set()
        release.wait(PATIENCE)

    def hand_off(state):
        pool.submit(line_of(State, index).invoke, {}, config(dog, run_name="background"))
        assert started.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        line_of(State, hand_off).invoke({}, config(dog))
        dog.advance(11, tick=1)
        release.set()
    [incident] = dog.opened
    assert incident.culprits[0].path == ["background", "index"]
