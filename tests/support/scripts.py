"""Scripts for the model server, and hangs that take no time."""

import asyncio
import contextlib
import threading

from support import PATIENCE, Clock
from support.idle_time import settle
from support.model_server import Say

LIMIT = 600  # seconds; no busy machine passes it
_hung = threading.Event()


def until_told(reply, then="I give up."):
    """Gives this reply until the prompt ends in a note."""
    return lambda request: Say(then) if "[stallwatch]" in str(request["messages"][-1]) else reply


def hang():
    _hung.set()
    threading.Event().wait(4 * PATIENCE)  # hang


async def ahang():
    _hung.set()
    await asyncio.Event().wait()  # ahang


def silence(exchange):
    """A model's reply that never comes, or never goes on."""
    _hung.set()
    exchange.server.closing.wait()


@contextlib.contextmanager
def skipping(watch):
    """Like `watch`, on a clock that skips to the limit after each of the hangs above.

    `watchdog.skip()` does the same for any other hang.
    """
    done, threads = threading.Event(), []

    def tick(watchdog):
        while not done.wait(0.02):
            hung = _hung.is_set()
            settle()  # until it is inside its wait, and the healthy work beside it is done
            if hung:
                _hung.clear()
                watchdog.advance(LIMIT, tick=LIMIT / 30)
            watchdog.advance(0.02)

    def make(**options):
        watchdog = watch(clock=Clock(), stall_after=LIMIT, **options)
        watchdog.skip = _hung.set
        threads.append(threading.Thread(target=tick, args=[watchdog]))
        threads[-1].start()
        return watchdog

    _hung.clear()
    try:
        yield make
    finally:
        done.set()
        for thread in threads:
            thread.join()
