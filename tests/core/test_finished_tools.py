"""No tool call is made twice: not by a retry, nor by a caller that has had a timeout."""

import asyncio
import queue
import threading
import weakref
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from stallwatch import Recover, StallError, watched
from stallwatch.recovery.keeping import MAX_SIZE
from support import PATIENCE

LIMIT = 0.5


def hang(*_):
    threading.Event().wait()


@dataclass
class Receipt:
    lines: list


class Mailer:
    def __init__(self):
        self.sent = []
        self.mail = watched(lambda to: self.sent.append(to) or Receipt([len(self.sent)]))


def attempts(dog, *bodies, wait=hang):
    """Run a step whose attempts are these functions. All but the last then hang."""
    left = list(bodies)

    def work():
        result = left.pop(0)()
        return wait() if left else result

    with dog.run("r") as run:
        return run.step("work").call(work)


@pytest.fixture
def dog(watch):
    return watch(stall_after=LIMIT, on_stall="retry")


def test_a_retry_gets_each_result_as_it_was_in_any_order_and_then_makes_new_calls(dog):
    mail = (mailer := Mailer()).mail
    got = attempts(
        dog,
        lambda: [mail(to).lines.append("changed") for to in "aab"],
        lambda: [mail(to).lines for to in "baaac"],
    )
    assert (got, mailer.sent) == ([[3], [1], [2], [4], [5]], list("aabac"))
    assert dog.wait_for("resolved").actions.count("reused the result of <lambda>") == 3


@pytest.mark.parametrize("change", ["arguments", "tool"])
def test_a_retry_that_makes_another_call_aborts_the_run_even_if_it_catches_that(dog, change):
    first, other = Mailer(), Mailer()

    def differently():
        with suppress(Exception):
            first.mail("A") if change == "arguments" else other.mail("a")
        hang()

    with pytest.raises(StallError):
        attempts(dog, lambda: first.mail("a"), differently)
    assert (first.sent, other.sent) == (["a"], [])
    assert "makes other tool calls" in dog.wait_for("escalated").outcome
    assert dog.wait_for("resolved").stopped


def test_a_result_is_kept_through_an_attempt_that_does_not_get_to_it(watch):
    mail = (mailer := Mailer()).mail
    dog = watch(stall_after=LIMIT, on_stall=Recover(retries=3))
    attempts(dog, lambda: mail("a"), list, lambda: (mail("a"), mail("b")), lambda: mail("b"))
    assert mailer.sent == ["a", "b"]


def test_a_tool_stands_for_those_inside_it_and_other_steps_hand_theirs_on(dog):
    mail = (mailer := Mailer()).mail
    both = watched(lambda: [mail("a"), mail("b")])

    def work():
        with dog.run("inner") as inner, inner.step("part"):
            return both(), mail("c")

    assert attempts(dog, work, work) == ([Receipt([1]), Receipt([2])], Receipt([3]))
    assert mailer.sent == ["a", "b", "c"]


@pytest.mark.parametrize("why", ["raises", "result", "argument", "large", "many"])
def test_a_step_is_not_retried_after_a_call_that_can_not_be_kept(dog, why):
    results = {"result": threading.Lock(), "large": "x" * MAX_SIZE, "many": "x" * (MAX_SIZE // 2)}
    tool, retried = watched(lambda _: 1 / 0 if why == "raises" else results.get(why)), []

    def first():
        for n in range(2):
            with suppress(ZeroDivisionError):
                tool(object() if why == "argument" else n)

    with pytest.raises(StallError):
        attempts(dog, first, lambda: retried.append(1))
    assert retried == []


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("apart", [False, True], ids=["awaited", "in a task"])
async def test_a_call_is_not_kept_if_the_clean_up_around_it_may_undo_it(dog, inside, apart):
    booked, tries = [], []

    @watched
    async def debit():
        booked.append(-30)

    async def pay():
        with suppress(ValueError):  # a block that is over before the hang
            await (asyncio.create_task(debit()) if apart else debit())

    async def transfer():
        if not inside:
            await pay()
        try:
            if inside:
                await pay()
            tries.append(1)
            await asyncio.sleep(3600 if len(tries) == 1 else 0)
        except Exception:
            del booked[:inside]
            raise
        booked.append(30)

    with suppress(StallError):
        await watched(transfer, watchdog=dog)()
    assert booked == ([] if inside else [-30, 30])


@pytest.mark.parametrize("way", ["in a step", "in a pool"])
def test_that_holds_however_far_inside_the_block_the_call_is_made(dog, way):
    booked, tries = [], []
    debit = watched(lambda: booked.append(-30))

    def transfer():
        try:
            run.step("pay").call(debit) if way == "in a step" else pool.submit(debit).result()
            tries.append(1)
            if len(tries) == 1:
                hang()
        except Exception:
            booked.clear()
            raise
        booked.append(30)

    with ThreadPoolExecutor(1) as pool, pytest.raises(StallError), dog.run("r") as run:
        run.step("transfer").call(transfer)
    assert booked == []


def test_a_step_is_not_retried_while_a_job_of_its_own_is_queued(dog):
    sent, free = [], threading.Event()
    mail = watched(sent.append, watchdog=dog)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(free.wait)
        try:
            with pytest.raises(StallError):
                attempts(dog, *[lambda: pool.submit(mail, "a")] * 2)
        finally:
            free.set()
    assert sent == ["a"]


def test_keeping_lets_no_argument_or_result_live_longer(watch):
    tool = watched(lambda given: Receipt([given]))

    def work():
        given = Receipt([])
        seen = [weakref.ref(given), weakref.ref(tool(given))]
        del given
        return [each() for each in seen]

    assert attempts(watch(on_stall="retry"), work) == [None, None]


def test_keeping_runs_none_of_the_programs_code(simulate):
    ran = []

    class Lazy:
        __class__ = property(lambda self: ran.append("evaluated") or int)

    class Saved(dict):
        def __setitem__(self, key, value):
            ran.append("saved")

    @dataclass
    class Pooled:
        def __new__(cls):
            ran.append("made")
            return object.__new__(cls)

    tool = watched(lambda given: None)
    for given in (Lazy(), Saved(a=1), object.__new__(Pooled)):
        attempts(simulate(on_stall="retry"), lambda given=given: tool(given))
    assert ran == []


def test_the_standard_librarys_values_are_plain_data(dog):
    @dataclass(frozen=True, slots=True)
    class Price:
        amount: Decimal

    row = namedtuple("Row", "day id")(date(2020, 1, 1), UUID(int=1))
    left = [value := (Price(Decimal(1)), row, Counter("aab"), Path("a"), {1})]
    tool = watched(lambda: left.pop())
    assert attempts(dog, tool, tool) == value


async def test_calls_that_ran_side_by_side_are_kept(dog):
    sent, got = [], []

    @watched
    async def mail(to):
        sent.append(to)
        return to.upper()

    @watched(watchdog=dog)
    async def work():
        got.append(await asyncio.gather(mail("a"), mail("b")))
        await asyncio.sleep(3600 if len(got) == 1 else 0)

    await work()
    assert (sent, got) == (["a", "b"], [["A", "B"]] * 2)


def test_a_thread_that_stands_in_for_an_abandoned_one_gets_the_kept_results(dog):
    mail, got = (mailer := Mailer()).mail, []

    @watched
    def work():
        got.append(mail("a"))
        return queue.SimpleQueue().get() if len(got) == 1 else got

    with dog.run("r"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(copy_context().run, work).result() == [Receipt([1])] * 2
    assert mailer.sent == ["a"]


def test_the_caller_of_a_watched_tool_gets_a_timeout_whose_text_is_the_note(watch):
    dog = watch(stall_after=LIMIT, on_stall="recover")
    with dog.run("r"), pytest.raises(TimeoutError, match=r"^\[stallwatch\] This call did not"):
        watched(hang)()
    resolved = dog.wait_for("resolved")
    assert (resolved.all_clear, resolved.actions[-1]) == (True, "raised a timeout from hang")


def test_a_timeout_that_nobody_handles_goes_from_tool_to_tool_and_then_aborts_the_run(watch):
    dog, agent = watch(stall_after=LIMIT, on_stall="recover"), watched(lambda: watched(hang)())
    with dog.run("handled"), pytest.raises(TimeoutError):
        agent()
    assert dog.wait_for("resolved").all_clear
    with pytest.raises(StallError) as raised, dog.run("unhandled"):
        agent()
    assert type(raised.value) is StallError
    assert (dog.wait_for("resolved", 2).stopped, dog.having("escalated")) == (True, [])


def test_a_caller_that_starts_over_after_the_timeout_repeats_no_call(watch):
    mail, charges, errors = (mailer := Mailer()).mail, [], []
    charge = watched(lambda amount: hang(charges.append(amount)), name="charge")
    with watch(stall_after=LIMIT, on_stall="recover").run("r"):
        for work in [lambda: (mail("a"), charge(1))] * 2 + [lambda: charge(1), lambda: mail("b")]:
            try:
                work()
            except TimeoutError as error:
                errors.append("not made" in str(error))
    assert (mailer.sent, charges, errors) == (["a", "b"], [1], [False, True, True])


def test_a_step_beside_that_caller_may_repeat_its_own_calls(watch):
    mail = (mailer := Mailer()).mail

    def beside():
        with run.step("beside"):
            mail("a")

    with watch(stall_after=LIMIT, on_stall="recover").run("r") as run:
        beside()
        with run.step("caller"):
            with pytest.raises(TimeoutError):
                watched(hang)()
            (thread := threading.Thread(target=beside)).start()
            thread.join(PATIENCE)
    assert mailer.sent == ["a", "a"]
