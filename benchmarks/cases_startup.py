"""Imports and commands, each in a fresh process. Wall time, best of several."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def imports():
    for adapter, framework in ADAPTERS.items():
        command = [sys.executable, "-c", TIMED.format(framework, adapter)]
        best = min(float(subprocess.check_output(command)) for _ in range(3))
        yield f"import {adapter}: {best * 1000:.0f} ms"


def commands():
    with tempfile.TemporaryDirectory() as folder:

        def best(*words, times=5):
            spent = []
            for _ in range(times):
                start = time.perf_counter()
                env = os.environ | {"XDG_STATE_HOME": folder}
                subprocess.check_output([sys.executable, *words], cwd=folder, env=env)
                spent.append(time.perf_counter() - start)
            return f"{min(spent) * 1000:.0f} ms"

        Path(folder, "app.py").touch()
        yield f"python app.py: {best('app.py')}"
        yield f"stallwatch run app.py: {best('-m', 'stallwatch', 'run', 'app.py')}"
        stack = [f"app.py:{line} in work" for line in range(20)]
        culprit = Culprit(["order", "fetch"], "http", "app.py:19", "no reply", stack, [19])
        incident = Incident(kind="stall", run="order", summary="Stalled", culprits=[culprit])
        for count in (1000, 10_000):
            lines = (dataclasses.replace(incident, id=str(n)).to_json() for n in range(count))
            Path(folder, "log.jsonl").write_text("\n".join(lines) + "\n")
            report = ("-m", "stallwatch", "report", "log.jsonl")
            text, page = best(*report, times=2), best(*report, "--html", "out.html", times=2)
            yield f"report, {count:,} incidents: {text}; with --html: {page}"
