"""Imports and commands, each in a fresh process. Best of several."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import figures

from stallwatch import Culprit, Incident

ADAPTERS = {
    "stallwatch_langgraph": "langgraph.graph",
    "stallwatch_crewai": "crewai",
    "stallwatch_autogen": "autogen_agentchat.teams",
}
# A collection that the framework has made due is not the adapter's cost.
TIMED = """import gc, time, {}
gc.collect()
start = time.perf_counter()
import {}
print(time.perf_counter() - start)"""


@figures
def imports():
    for adapter, framework in ADAPTERS.items():
        command = [sys.executable, "-c", TIMED.format(framework, adapter)]
        best = min(float(subprocess.check_output(command)) for _ in range(3))
        yield f"import {adapter}: {best * 1000:.0f} ms"


def _spawn(folder, words, env):
    """The CPU seconds and the peak megabytes of one Python process."""
    variables = os.environ | {"XDG_STATE_HOME": folder, "PATH": str(Path(sys.executable).parent)}
    variables |= {"PYTHONDONTWRITEBYTECODE": "", **env}  # an installed package has its bytecode
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *words.split()], cwd=folder, env=variables, **quiet)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, words
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


@figures
def commands():
    with tempfile.TemporaryDirectory() as folder:

        def best(words, times=15, **env):
            return min(_spawn(folder, words, env) for _ in range(times))

        Path(folder, "app.py").touch()
        bare = best("app.py")[0]
        yield f"python app.py: {bare * 1000:.0f} ms"
        yield f"with STALLWATCH_AUTO=1: {best('app.py', STALLWATCH_AUTO='1')[0] / bare:.1f}x"
        settings = ("--stall-after 2m", "--store local", "--ping-url http://127.0.0.1:9")
        for words in ("app.py", "python app.py", *(f"{each} app.py" for each in settings)):
            yield f"stallwatch run {words}: {best(f'-m stallwatch run {words}')[0] / bare:.1f}x"
        stack = [f"app.py:{line} in work" for line in range(20)]
        culprit = Culprit(["order", "fetch"], "http", "app.py:19", "no reply", stack, [19])
        incident = Incident(kind="stall", run="order", summary="Stalled", culprits=[culprit])
        line = incident.to_json()
        for count in (1000, 100_000):
            with open(Path(folder, "log.jsonl"), "w") as log:
                log.writelines(f"{line.replace(incident.id, str(n))}\n" for n in range(count))
            for words in ("report log.jsonl", "report log.jsonl --html out.html"):
                spent, peak = best(f"-m stallwatch {words}", times=2)
                yield f"{words}, {count:,} incidents: {spent:.2f} s, {peak:.0f} MB"
