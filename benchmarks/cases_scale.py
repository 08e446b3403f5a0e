"""Many runs, many steps and many stacks."""

import asyncio
import gc
import logging
import threading
import time
import tracemalloc

import psutil
from harness import figures

import stallwatch

logging.getLogger("stallwatch").addHandler(logging.NullHandler())


@figures
def open_runs(count=10_000, limit=12):
    incidents = []
    watchdog = stallwatch.Watchdog(budgets={"hang": limit}, on_incident=incidents.append)

    async def wait(name, release):
        with watchdog.run("order") as run, run.step(name):
            await release.wait()

    async def unwatched(name, release):
        await release.wait()

    async def memory(work):
        release = asyncio.Event()
        tracemalloc.start()
        tasks = [asyncio.create_task(work("wait", release)) for _ in range(count)]
        await asyncio.sleep(0)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        release.set()
        await asyncio.gather(*tasks)
        return size

    async def load():
        release = asyncio.Event()
        tasks = [asyncio.create_task(wait("wait", release)) for _ in range(count)]
        await asyncio.sleep(0)
        tasks.append(asyncio.create_task(wait("hang", release)))
        began, shares = time.time(), []
        for seconds in (2, 20):
            spent = time.process_time()
            await asyncio.sleep(seconds)
            shares.append((time.process_time() - spent) / seconds)
        release.set()
        await asyncio.gather(*tasks)
        return shares, incidents[0].at - began - limit

    (first, later), late = asyncio.run(load())
    size = (asyncio.run(memory(wait)) - asyncio.run(memory(unwatched))) / count
    yield f"{count:,} runs: {first:.1%} of a core in the first 2 s, then {later:.1%}"
    yield f"{size:,.0f} bytes for a run with one step; the hang was reported {late:.2f} s late"


@figures
def million_steps():
    watchdog, process = stallwatch.Watchdog(), psutil.Process()

    def work(runs, steps):
        for _ in range(runs):
            with watchdog.run("batch") as run:
                for number in range(steps):
                    with run.step("item", input=number) as step:
                        step.output = number
        gc.collect()
        return process.memory_info().rss // 1024, process.num_threads(), process.num_fds()

    before = work(100, 1000)
    for runs, steps in ((1, 1_000_000), (100_000, 10)):
        size, threads, files = (a - b for a, b in zip(work(runs, steps), before, strict=True))
        yield f"{runs:,} x {steps:,} steps: {size:+} kB, {threads:+} threads, {files:+} descriptors"


@figures
def long_chains():
    for length in (10, 10_000):
        found = threading.Event()
        watchdog = stallwatch.Watchdog(on_incident=lambda _, found=found: found.set())
        with watchdog.run("ring") as run:
            steps = [run.step(f"link{number}").open() for number in range(length)]
            for number, step in enumerate(steps):
                if step is steps[-1]:
                    time.sleep(2)
                    closed = time.monotonic()
                step.bind()
                stallwatch.waiting_on(f"link{(number + 1) % length}").__enter__()
            found.wait(60)
            delay = time.monotonic() - closed
            yield f"a ring of {length:,} waits: reported {delay:.2f} s after it closed"


@figures
def ring_of_threads(count=1000):
    found, locks = threading.Event(), [threading.Lock() for _ in range(count)]
    watchdog = stallwatch.Watchdog(on_incident=lambda _: found.set())
    ready = threading.Barrier(count + 1)

    def work(mine, other):
        with mine:
            ready.wait()
            with other:
                pass

    with watchdog.run("ring") as run:
        for number in range(count):
            step, pair = run.step(f"link{number}"), (locks[number], locks[number - 1])
            threading.Thread(target=step.call, args=(work, *pair), daemon=True).start()
        ready.wait()
        closed = time.monotonic()
        found.wait(60)
        delay = time.monotonic() - closed
        yield f"a ring of {count:,} threads: reported {delay:.2f} s after it closed"


@figures
def dumps(count=1000):
    watchdog = stallwatch.Watchdog(clock=time.monotonic)

    def timed(run):
        from stallwatch.diagnosis.culprits import diagnose_step

        spent, scene = time.process_time(), watchdog.engine.scene()
        for step in scene.tree(run).leaves:
            diagnose_step(step, scene)
        return f"{(time.process_time() - spent) * 1000:.0f} ms"

    with watchdog.run("threads") as run:
        release = threading.Event()
        for _ in range(count):
            threading.Thread(target=run.step("wait").call, args=(lambda: release.wait(),)).start()
        time.sleep(0.5)
        yield f"reading {count:,} threads: {timed(run)}"
        release.set()

    async def main():
        async def wait():
            await release.wait()

        with watchdog.run("tasks") as run:
            release = asyncio.Event()
            tasks = [asyncio.create_task(run.step("wait").acall(wait)) for _ in range(count)]
            spent = await asyncio.to_thread(lambda: time.sleep(0.5) or timed(run))
            release.set()
            await asyncio.gather(*tasks)
        return spent

    yield f"reading {count:,} tasks: {asyncio.run(main())}"
