"""Measures what watching costs, as ratios of CPU time.

    uv run --group bench python benchmarks/run.py [--rounds N] [--only VARIANT] [word ...]

A word picks the benchmarks whose name holds it. Each variant of a job has a process of its own, so
that the bare one never imports stallwatch. The processes take turns, and a ratio is the median over
the rounds. Two processes differ a little by chance, so each variant gets several in a row.
"""

import argparse
import ast
import contextlib
import gc
import importlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))

PROCESSES = 3


def benchmarks():
    """Found without importing them, since each loads a framework."""
    for file in sorted(HERE.glob("cases_*.py")):
        for node in ast.parse(file.read_text()).body:
            marks = map(ast.unparse, getattr(node, "decorator_list", ()))
            if any(mark.startswith(("compared", "figures")) for mark in marks):
                yield f"{file.stem.removeprefix('cases_')}.{node.name}"


def load(name):
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"cases_{module}"), function)


def serve(name, variant):
    """Do the job once for each line of input, and answer with its CPU time."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the job prints
    with load(name).prepare(variant) as job:
        for _ in sys.stdin:
            gc.collect()
            start = time.process_time()  # all threads, so the watchdog's own counts too
            job()
            spent = time.process_time() - start
            assert variant != "bare" or "stallwatch" not in sys.modules, "bare imports stallwatch"
            print(spent, file=answers)


def compare(name, variants, rounds):
    times = {variant: [] for variant in variants}
    for seed in range(PROCESSES):
        with contextlib.ExitStack() as stack:
            workers = {each: stack.enter_context(start(name, each, seed)) for each in variants}
            for turn in range(-2, max(rounds // PROCESSES, 1)):  # the first two warm up
                for variant in variants[:: -1 if turn % 2 else 1]:
                    print(file=workers[variant].stdin, flush=True)
                    spent = float(workers[variant].stdout.readline())
                    if turn >= 0:
                        times[variant].append(spent)
    for variant, spent in times.items():
        ratios = (mine / first for mine, first in zip(spent, times[variants[0]], strict=True))
        median = statistics.median(spent) * 1000
        yield f"{variant:42} {median:9.1f} ms {statistics.median(ratios):7.2f}x"


def start(name, variant, seed):
    return subprocess.Popen(
        [sys.executable, __file__, "--here", name, "--serve", variant],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": str(seed)},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=45)
    parser.add_argument("--only", action="append", help="only these variants, and the first")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.here, options.serve)
    elif name := options.here:
        first, *others = (case := load(name)).variants or [None]
        variants = [first, *(each for each in others if each in (options.only or others))]
        for line in compare(name, variants, options.rounds) if first else case():
            print(f"  {line}", flush=True)
    else:
        from support import OFFLINE

        for name in benchmarks():
            if any(word in name for word in options.words or [""]):
                print(name, flush=True)
                command = [sys.executable, __file__, *sys.argv[1:], "--here", name]
                subprocess.run(command, env=os.environ | OFFLINE, check=True)


if __name__ == "__main__":
    main()
