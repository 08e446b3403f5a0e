"""The wait graph against brute force."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from stallwatch.tracking import graph

SIZE = 6
nodes = st.integers(0, SIZE - 1)
graphs = st.lists(
    st.lists(st.lists(nodes, min_size=1, max_size=3), max_size=2), min_size=SIZE, max_size=SIZE
).map(lambda clauses: dict(enumerate(clauses)))


def reachable(edges, start):
    found = set(edges[start])
    for _ in edges:
        found |= {target for node in found for target in edges[node]}
    return found


@given(graphs)
def test_the_stuck_are_the_union_of_all_sets_that_hold_themselves_up(needs):
    expected = set()
    for size in range(1, SIZE + 1):
        for group in map(set, combinations(needs, size)):
            if all(any(set(clause) <= group for clause in needs[node]) for node in group):
                expected |= group
    assert set(graph.stuck(needs)) == expected


@given(graphs)
def test_roots_are_the_groups_that_nothing_leads_out_of(needs):
    edges = {node: [m for clause in clauses for m in clause] for node, clauses in needs.items()}
    expected = {
        frozenset({node} | reachable(edges, node))
        for node in edges
        if all(node in reachable(edges, other) for other in reachable(edges, node))
    }
    assert set(map(frozenset, graph.roots(edges))) == expected


@given(graphs, nodes, nodes)
def test_a_path_follows_edges_and_exists_whenever_the_goal_is_reachable(needs, start, goal):
    edges = {node: [m for clause in clauses for m in clause] for node, clauses in needs.items()}
    way = graph.path(edges, start, {goal})
    assert bool(way) == (goal in reachable(edges, start))
    assert all(way[n + 1] in edges[way[n]] for n in range(len(way) - 1))
    assert not way or (way[0], way[-1]) == (start, goal)


def test_a_ring_of_ten_thousand_needs_no_recursion():
    edges = graph.stuck({n: [[(n + 1) % 10_000]] for n in range(10_000)})
    assert [len(group) for group in graph.roots(edges)] == [10_000]
