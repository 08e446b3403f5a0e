"""Sets variants of a job against a process that never imports stallwatch.

Each variant has a process of its own, and they take turns. A job is a function of a module in this
folder: it gets a variant's name, and returns the callable to time.
"""

import gc
import importlib
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

BARE = "bare"


def compare(job, variants, rounds=41):
    """Yields a line for each variant. `job` is "module.function"."""
    times = {variant: [] for variant in (BARE, *variants)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, __file__, job, name], **pipes)
            )
            for name in times
        }
        for turn in range(-2, rounds):  # the first two warm up
            for name in list(workers)[:: -1 if turn % 2 else 1]:
                workers[name].stdin.write("\n")
                spent = float(workers[name].stdout.readline())
                if turn >= 0:
                    times[name].append(spent)
    for name, spent in times.items():
        ratio = statistics.median(a / b for a, b in zip(spent, times[BARE], strict=True))
        label = f"{job.partition('.')[2]}: {name}"
        yield f"{label:42} {statistics.median(spent) * 1000:9.1f} ms {ratio:7.2f}x"


def serve(job, variant):
    module, _, function = job.partition(".")
    work = getattr(importlib.import_module(module), function)(variant)
    work()
    gc.collect()
    gc.freeze()  # or each round would pay for collecting among all that is imported
    for _ in sys.stdin:
        start = time.process_time()  # all threads, so the watchdog's own counts too
        work()
        print(time.process_time() - start, flush=True)
    assert variant != BARE or "stallwatch" not in sys.modules


if __name__ == "__main__":
    serve(*sys.argv[1:])
