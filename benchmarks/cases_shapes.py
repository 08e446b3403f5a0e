"""What the watchdog's own threads take from healthy programs of many shapes. Needs Linux.

The hold on the GIL is an upper bound: the most CPU time that they used between two turns of a
thread that asks for the GIL every millisecond.
"""

import asyncio
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness import figures

SECONDS = 12
SHAPES = {}
dog = None


def shape(function):
    SHAPES[function.__doc__] = function
    return function


def in_threads(count, work):
    with dog.run("r") as run:
        for _ in range(count):
            threading.Thread(target=run.step("s").call, args=(work,), daemon=True).start()
        time.sleep(3600)


async def in_one_step(count, work):
    with dog.run("r") as run, run.step("s"):
        await asyncio.gather(*(work() for _ in range(count)))


async def in_steps(count, work):
    with dog.run("r") as run:
        await asyncio.gather(*(run.step("s").acall(work) for _ in range(count)))


async def in_runs(count, work):
    await asyncio.gather(*(dog.run("r").acall(work) for _ in range(count)))


def behind(limit, seconds):
    async def work():
        async with limit:
            await asyncio.sleep(seconds)

    return work


@shape
async def semaphore():
    """20,000 tasks behind a semaphore, in one step"""
    await in_one_step(20_000, behind(asyncio.BoundedSemaphore(10), 0.05))


@shape
async def lock():
    """5,000 steps behind a lock"""
    await in_steps(5000, behind(asyncio.Lock(), 2))


@shape
async def runs():
    """10,000 runs that await futures"""

    async def work():
        await asyncio.get_running_loop().create_future()

    await in_runs(10_000, work)


@shape
async def timeouts():
    """5,000 runs behind a semaphore, each under a timeout"""
    work = behind(asyncio.BoundedSemaphore(50), 2)
    await in_runs(5000, lambda: asyncio.wait_for(work(), 3600))


@shape
async def chain():
    """a chain of 5,000 tasks"""

    async def link(depth):
        await (asyncio.create_task(link(depth - 1)) if depth else asyncio.Future())

    await in_steps(1, lambda: link(5000))


@shape
async def tree():
    """a tree of 10,000 tasks"""

    async def node(depth):
        await (asyncio.gather(*(node(depth - 1) for _ in range(10))) if depth else asyncio.Future())

    await in_steps(1, lambda: node(4))


@shape
async def declared():
    """a chain of 5,000 declared waits that keep changing"""
    from stallwatch import waiting_on

    async def link(number):
        while True:
            with waiting_on(f"link{number + 1}"):
                await asyncio.sleep(1 + number * 7919 % 100 / 50)

    with dog.run("r") as run:
        await asyncio.gather(*(run.step(f"link{n}").acall(link, n) for n in range(5000)))


@shape
async def pool():
    """10,000 jobs queued in a pool of 32"""
    loop, workers = asyncio.get_running_loop(), ThreadPoolExecutor(32)
    await in_one_step(10_000, lambda: loop.run_in_executor(workers, time.sleep, 2))


@shape
def pipes():
    """200 threads in os.read"""
    in_threads(200, lambda: os.read(os.pipe()[0], 1))


@shape
def children():
    """50 threads that wait on a child"""
    in_threads(50, lambda: subprocess.run(["sleep", str(SECONDS + 5)], capture_output=True))


@shape
def thread_lock():
    """1,000 threads behind a lock"""
    turn = threading.Lock()

    def work():
        with turn:
            time.sleep(1)

    in_threads(1000, work)


@shape
def deep():
    """100 threads, each 800 frames deep"""

    def descend(depth=800):
        return descend(depth - 1) if depth else queue.Queue().get()

    in_threads(100, descend)


@shape
def long_function():
    """a thread in a function of 5,000 lines"""
    names = {"time": time}
    exec("def work():\n" + "    x = len('a')\n" * 5000 + "    time.sleep(3600)", names)
    in_threads(1, names["work"])


def own_cpu_time():
    """Of the threads that the program has not started."""
    known = {thread.native_id for thread in threading.enumerate()}
    own = [n for n in map(int, os.listdir("/proc/self/task")) if n not in known]
    return lambda: sum(time.clock_gettime((~n << 3) | 6) for n in own)


def measure(name):
    global dog
    import stallwatch

    incidents = []
    dog = stallwatch.Watchdog(on_incident=incidents.append)
    with dog.run("start"):
        clock = own_cpu_time()
    program = SHAPES[name]
    threading.Thread(target=lambda: asyncio.run(program()), daemon=True).start()
    first = last = clock()
    end, longest = time.monotonic() + SECONDS, 0
    while time.monotonic() < end:
        time.sleep(0.001)
        longest, last = max(longest, (now := clock()) - last), now
    share = (last - first) / SECONDS
    print(f"{name:54}{share:6.1%} of a core, GIL {longest * 1000:3.0f} ms, {len(incidents)} alerts")
    sys.stdout.flush()
    os._exit(0)


@figures
def healthy():
    for name in SHAPES:
        yield subprocess.check_output([sys.executable, __file__, name], text=True).rstrip()


if __name__ == "__main__":
    measure(sys.argv[1])
