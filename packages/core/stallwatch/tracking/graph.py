"""The wait graph's arithmetic, over any hashable nodes. All of it is linear and none recursive."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

N = TypeVar("N", bound=Hashable)

# A node can go on once each of its clauses has one member that can.
Clauses = Sequence[Collection[N]]


def explore(starts: Iterable[N], needs: Callable[[N], Clauses[N]]) -> dict[N, Clauses[N]]:
    """The part of the graph that can be reached from these nodes."""
    graph: dict[N, Clauses[N]] = {}
    pending = deque(starts)
    while pending:
        if (node := pending.popleft()) not in graph:
            graph[node] = clauses = needs(node)
            for clause in clauses:
                pending.extend(clause)
    return graph


def stuck(graph: Mapping[N, Clauses[N]]) -> dict[N, list[N]]:
    """The nodes that can never go on, each with those that hold it up."""
    # One number for each clause, as containers by the thousand are slow to make.
    clauses = [(node, clause) for node, its in graph.items() for clause in its]
    unmet = {node: len(its) for node, its in graph.items()}
    free = [node for node, count in unmet.items() if not count]
    member_of: dict[N, list[int]] = defaultdict(list)
    for number, (_, clause) in enumerate(clauses if free else ()):
        for member in clause:
            member_of[member].append(number)
    met: set[int] = set()
    for freed in free:
        for number in member_of.get(freed, ()):
            if number not in met:
                met.add(number)
                unmet[node := clauses[number][0]] -= 1
                if not unmet[node]:
                    free.append(node)
    edges: dict[N, list[N]] = {}
    for number, (node, clause) in enumerate(clauses):
        if number not in met:
            edges.setdefault(node, []).extend(clause)
    return edges


def roots(edges: Mapping[N, Sequence[N]]) -> list[list[N]]:
    """Where all edges lead in the end: the strongly connected groups that no edge leaves."""
    rank: dict[N, int] = {}
    low: dict[N, int] = {}
    pending: list[N] = []
    settled: set[N] = set()
    found = []
    for start in edges:
        if start in rank:
            continue
        trail = [(start, iter(edges[start]))]
        rank[start] = low[start] = len(rank)
        pending.append(start)
        while trail:
            node, targets = trail[-1]
            for target in targets:
                if target not in rank:
                    rank[target] = low[target] = len(rank)
                    pending.append(target)
                    trail.append((target, iter(edges[target])))
                    break
                if target not in settled:
                    low[node] = min(low[node], rank[target])
            else:
                trail.pop()
                if trail:
                    low[trail[-1][0]] = min(low[trail[-1][0]], low[node])
                if low[node] == rank[node]:
                    group = [pending.pop()]
                    while rank[group[-1]] != rank[node]:
                        group.append(pending.pop())
                    if not any(t in settled for member in group for t in edges[member]):
                        found.append(group[::-1])
                    settled.update(group)
    return found


def path(edges: Mapping[N, Sequence[N]], start: N, goals: Collection[N]) -> list[N]:
    """A shortest path of one edge or more, with both its ends, or [] if there is none."""
    came_from: dict[N, N] = {}
    pending = deque([start])
    while pending:
        node = pending.popleft()
        for target in edges[node]:
            if target in goals:
                way = [target, node]
                while way[-1] != start:
                    way.append(came_from[way[-1]])
                return way[::-1]
            if target not in came_from and target != start:
                came_from[target] = node
                pending.append(target)
    return []
