"""Measures what watching costs, as ratios of CPU time taken in interleaved rounds.

    uv run --group bench python benchmarks/run.py [--rounds N] [word ...]

Each benchmark runs in a process of its own. A word picks those whose name holds it.
"""

import argparse
import contextlib
import gc
import importlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support import OFFLINE

# Each returns variants of one job, as callables by name. The rest are set against the first.
RATIOS = [
    "langgraph.sync_steps",
    "langgraph.async_steps",
    "langgraph.large_state",
    "langgraph.tokens",
    "autogen.sends",
    "autogen.publishes",
    "crewai.variants",
    "http.variants",
    "core.steps",
    "core.large_state",
    "core.watched",
    "core.tokens",
    "core.waits",
]
# Each yields lines of figures.
FIGURES = [
    "scale.open_runs",
    "scale.million_steps",
    "scale.long_chains",
    "scale.dumps",
    "startup.imports",
    "startup.commands",
]


def load(name):
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"cases_{module}"), function)


def cpu_time(job):
    gc.collect()
    start = time.process_time()  # all threads, so the watchdog's own counts too
    job()
    return time.process_time() - start


def compare(name, rounds):
    with contextlib.ExitStack() as stack:
        variants = load(name)()
        if not isinstance(variants, dict):
            variants = stack.enter_context(variants)
        times = {label: [] for label in variants}
        for turn in range(-1, rounds):
            for label in list(variants)[:: -1 if turn % 2 else 1]:
                spent = cpu_time(variants[label])
                if turn >= 0:  # the first round warms up
                    times[label].append(spent)
    base = next(iter(times.values()))
    for label, spent in times.items():
        ratio = statistics.median(mine / theirs for mine, theirs in zip(spent, base, strict=True))
        yield f"{label:42} {statistics.median(spent) * 1000:9.1f} ms {ratio:7.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if name := options.here:
        for line in compare(name, options.rounds) if name in RATIOS else load(name)():
            print(f"  {line}", flush=True)
        return
    for name in (*RATIOS, *FIGURES):
        if any(word in name for word in options.words or [""]):
            print(name, flush=True)
            command = [sys.executable, __file__, "--here", name, "--rounds", str(options.rounds)]
            subprocess.run(command, env=os.environ | OFFLINE, check=True)


if __name__ == "__main__":
    main()
