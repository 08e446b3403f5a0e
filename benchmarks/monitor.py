"""One monitor and one Redis under a simulated fleet: does it keep its deadlines, and at what load?

    python benchmarks/monitor.py [--workers 200] [--runs 20000] [--step-every 10] [--seconds 30]

Each simulated worker is a real watchdog with a real publisher and its own connection. They share
one process and a few threads, which finish their steps and give each its round four times a
second. Cycles and deaths are injected among them while all the rest go on working. Needs
`redis-server` and the extra "redis".
"""

import json
import logging
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import psutil
import redis
import tenacity

from stallwatch import Watchdog
from stallwatch.store.publisher import TICK, Publisher
from stallwatch.store.urls import open_store
from stallwatch.tracking.steps import Step, Wait

DEADLINES = {"deadlock": 3.0, "process_lost": 15.0}
COUNTERS = ("total_commands_processed", "total_net_input_bytes", "total_net_output_bytes")
FAULTS = 10  # of each kind
WARM_UP = 5.0
THREADS = 10


class Worker:
    def __init__(self, url, number, runs, with_ids):
        self.name = f"worker-{number}"
        self.watchdog = Watchdog(store="", clock=time.monotonic)  # a given clock: no threads
        self.publisher = Publisher(open_store(url), self.watchdog)
        ids = [f"order-{number}-{index}" if with_ids else None for index in range(runs)]
        self.calls = deque(self._begin(id) for id in ids)
        self.owed = 0.0
        self.dead = False

    def _begin(self, id):
        node = Step("research", self.watchdog.run(self.name, id=id).open(), agent="analyst").open()
        return Step("model", node, "tool").open()

    def work(self, steps):
        self.owed += steps
        while self.owed >= 1:
            self.owed -= 1
            call = self.calls.popleft()
            call.forget()
            call.parent.progress()
            self.calls.append(Step("model", call.parent, "tool").open())
            self.publisher.note_look([call.run])
        self.publisher.round()

    def wait(self, run_id, name, other):
        step = Step(name, self.watchdog.run(run_id, id=run_id).open()).open()
        Wait(step, (other,), False, False).__enter__()


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
    stack.callback(process.terminate)
    return psutil.Process(process.pid)


def drive(crew, until, step_every):
    """Keep some workers working. Returns the times between two rounds of one worker."""
    laps, last = [], time.monotonic() - TICK
    while (now := time.monotonic()) < until:
        laps.append(now - last)
        last = now
        for index, worker in enumerate(crew, 1):
            if not worker.dead:
                worker.work(len(worker.calls) * laps[-1] / step_every)
            time.sleep(max(now + TICK * index / len(crew) - time.monotonic(), 0))
    return laps


def simulate(fleet, seconds, step_every, events=()):
    """Run the fleet for so long, and call each event at its time."""
    began = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        crews = [fleet[first::THREADS] for first in range(THREADS)]
        jobs = [pool.submit(drive, crew, began + seconds, step_every) for crew in crews]
        for when, event in events:
            time.sleep(max(began + when - time.monotonic(), 0))
            event()
    return [lap for job in jobs for lap in job.result()]


def faults(fleet, seconds, started):
    def cycle(number):
        fleet[2 * number].wait(f"cycle-{number}", "writer", "critic")
        fleet[2 * number + 1].wait(f"cycle-{number}", "critic", "writer")
        started["deadlock", f"cycle-{number}"] = time.time()

    def death(number):
        fleet[-1 - number].dead = True
        started["process_lost", fleet[-1 - number].name] = time.time()

    for number in range(FAULTS):
        when = number * (seconds - DEADLINES["process_lost"] - 2) / FAULTS
        yield when, partial(cycle, number)
        yield when, partial(death, number)


@click.command(help=__doc__)
@click.option("--workers", type=click.IntRange(3 * FAULTS), default=200)
@click.option(
    "--runs", type=click.IntRange(1), default=20_000, help="Open in all workers together."
)
@click.option("--step-every", default=10.0, help="Seconds between two steps of one run.")
@click.option("--seconds", type=click.FloatRange(20), default=30.0)
@click.option("--with-ids", is_flag=True, help="Give every run an id, as if it might be shared.")
def main(workers, runs, step_every, seconds, with_ids):
    logging.basicConfig()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        url, log = f"redis://127.0.0.1:{port}", folder / "incidents.jsonl"
        options = ["--bind", "127.0.0.1", "--port", port, "--save", ""]
        server = start(stack, "redis-server", *options, cwd=folder)
        client = redis.Redis.from_url(url)
        tenacity.Retrying(stop=tenacity.stop_after_delay(10), wait=tenacity.wait_fixed(0.05))(
            client.ping
        )
        command = ["-m", "stallwatch", "monitor", "--store", url, "--incident-log", str(log)]
        quiet = {"stderr": subprocess.DEVNULL, "env": {}}  # no alert goes to a configured channel
        monitor = start(stack, sys.executable, *command, **quiet)

        fleet = [Worker(url, n, -(-runs // workers), with_ids) for n in range(workers)]
        simulate(fleet, WARM_UP, step_every)
        processes = {"Redis": server, "monitor": monitor, "simulated fleet": psutil.Process()}
        for process in processes.values():
            process.cpu_percent()
        before, started = client.info(), {}
        laps = simulate(fleet, seconds, step_every, faults(fleet, seconds, started))
        after = client.info()

        print(f"{platform.platform()}, {psutil.cpu_count()} cores, Redis {after['redis_version']}")
        print(f"{workers} workers, {runs:,} open runs, {runs / step_every:,.0f} steps a second")
        print(f"between a worker's rounds: median {statistics.median(laps):.2f} s (due: {TICK} s)")
        for name, process in processes.items():
            memory = process.memory_info().rss / 1e6
            print(f"{name}: {process.cpu_percent():.1f}% of a core, {memory:.0f} MB")
        rate = {key: (after[key] - before[key]) / seconds for key in COUNTERS}
        print(
            f"Redis: {rate['total_commands_processed']:,.0f} commands a second, scripts' own too; "
            f"{rate['total_net_input_bytes'] / 1e6:.1f} MB/s in, "
            f"{rate['total_net_output_bytes'] / 1e6:.1f} MB/s out, "
            f"{after['used_memory'] / 1e6:.0f} MB of data"
        )
        lines = log.read_text().splitlines() if log.exists() else []
        sys.exit(not report([json.loads(line) for line in lines], started))


def report(incidents, started):
    opened = [each for each in incidents if each["status"] == "open"]
    found = {(each["kind"], each["run"]): each["at"] for each in opened}
    kept = len(opened) == len(started)
    for kind, deadline in DEADLINES.items():
        delays = [found[key] - at for key, at in started.items() if key[0] == kind and key in found]
        kept &= len(delays) == FAULTS and max(delays) <= deadline
        times = (
            f", median {statistics.median(delays):.1f} s, worst {max(delays):.1f} s"
            if delays
            else ""
        )
        print(f"{kind}: {len(delays)} of {FAULTS} reported{times} (deadline {deadline:.0f} s)")
    print(f"false or repeated alerts: {len(opened) - len(found.keys() & started.keys())}")
    return kept


if __name__ == "__main__":
    main()
