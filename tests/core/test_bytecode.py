"""What a frame's bytecode says of its call and its `with` blocks, on whichever Python this is."""

import argparse
import asyncio.base_events
import contextlib
import inspect
import os
import sys
import types

import pytest

from stallwatch.cpython import bytecode, sites
from stallwatch.cpython.variables import MISSING


class Manager(contextlib.nullcontext):
    def acquire(self, *_):
        return acquired()

    def release(self):
        pass


A, B = Manager(), Manager()


def site(*args, **kwargs):
    return sites.site_of(sys._getframe(1))


def entered():
    return sites.entered_by(sys._getframe(1))


def acquired():
    return sites.acquired_by(sys._getframe(1 + (sys._getframe(1).f_code.co_name == "acquire")))


def test_a_call_is_read_with_its_owners_and_arguments(monkeypatch):
    monkeypatch.setattr(os, "site", site, raising=False)
    table, key, wait = {"x": [types.SimpleNamespace(site=site)]}, "x", 2.5
    assert (found := os.site(1, wait if key else 0, timeout=wait)).callee is site
    assert found[:2] + found[4:] == ("site", [os], [1, MISSING], {"timeout": 2.5})
    found = table[key][0].site()
    assert (found.owners, found.argument(0, "timeout")) == (table["x"], None)
    found = site(*[1])
    assert (found.callee, found.argument(0, "timeout")) == (site, MISSING)


def test_with_blocks_are_read_through_loops_and_handlers():
    with A:
        for _ in "ab":
            try:
                raise ValueError
            except ValueError:
                with B:
                    inner = entered()
        outer = entered()
    after = entered()
    assert (inner, outer, after) == ([A, B], [A], [])


class Store:
    lock = A

    @contextlib.contextmanager
    def cursor(self, also=B):
        with self.lock, also:
            yield
        self.afterwards = entered(), sites.entered_by(sys._getframe(2))

    def rows(self, also):
        with self.cursor(also):
            yield 1
            yield 2

    def some_rows(self):
        with self.lock:
            yield 1
        yield 2


def test_a_paused_generator_holds_what_it_is_inside_of_at_every_yield():
    store = Store()
    with store.cursor(also=B):
        in_with = entered()
    assert (in_with, store.afterwards) == ([A, MISSING], ([], []))
    for _ in store.rows(B):
        in_loop = entered()
    for _ in store.some_rows():
        in_other_loop = entered()
    assert (in_loop, in_other_loop) == ([A, B], [])


def test_a_manager_whose_name_has_been_assigned_to_is_not_mistaken_for_the_new_one():
    locks, index = [A, B], 0
    with locks[index]:
        index += 1
        found = entered()
    assert B not in found


def test_a_lock_taken_by_hand_is_held_only_between_acquire_and_finally():
    A.acquire()
    try:
        waiting = B.acquire()
        A.release()
        let_go = acquired()
    finally:
        A.release()
        B.release()
    assert (waiting, let_go) == ([A], [])


def test_a_lock_that_may_not_have_been_got_is_not_held():
    got = A.acquire(False)
    try:
        found = acquired()
    finally:
        if got:
            A.release()
    assert found == []


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, contextlib])
def test_the_stack_on_paper_is_never_deeper_than_the_compilers(module):
    codes = [compile(inspect.getsource(module), "module", "exec")]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
        assert max(map(len, bytecode.Function(code).stacks.values())) <= code.co_stacksize
