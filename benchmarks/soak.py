"""The soak: 10,000 healthy runs, and then 1,000 hangs among 2,000 more, with every core busy.

uv run python benchmarks/soak.py [--scale 0.1] [--seed 1] [--on-stall retry]
"""

import argparse
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support import OFFLINE

BURN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


class Faults(logging.Handler):
    """Shows stallwatch's own faults, and keeps the thousand alerts off the screen."""

    count = 0

    def emit(self, record):
        if not hasattr(record, "incident"):
            self.count += 1
            print(self.format(record))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--on-stall", choices=["recover", "retry"], default="recover")
    options = parser.parse_args()
    os.environ.update(OFFLINE)
    from support.soak import soak

    logging.getLogger("crewai").setLevel(logging.ERROR)
    logging.getLogger("stallwatch").addHandler(faults := Faults())
    burners = [subprocess.Popen([sys.executable, "-c", BURN]) for _ in range(os.cpu_count())]
    wrong = []
    for healthy, hangs, threads in ((10_000, 0, 16), (2000, 1000, 64)):
        healthy, hangs, start = (
            int(healthy * options.scale),
            int(hangs * options.scale),
            time.time(),
        )
        found = soak(
            healthy,
            hangs,
            seed=options.seed,
            stall_after=10,
            threads=threads,
            on_stall=options.on_stall,
        )
        took = time.time() - start
        print(
            *found,
            f"{healthy} healthy, {hangs} hangs: {len(found)} wrong in {took:.0f} s",
            sep="\n",
        )
        wrong += found
    for burner in burners:
        burner.kill()
    return bool(wrong or faults.count)


if __name__ == "__main__":
    sys.exit(main())
