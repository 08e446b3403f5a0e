"""The servers and runners of docs/deployments.md, each with a graph or a crew that hangs."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import line_with, until
from support.model_server import Silence

BIN = Path(sys.executable).parent
PATIENCE = 150  # several processes import a framework first
GRAPH = """
import time
from langgraph.graph import START, StateGraph
def fetch(state):
    time.sleep(600)  # stuck
graph = StateGraph(dict).add_node(fetch).add_edge(START, "fetch").compile()
"""
APPS = {
    "web.py": """
from fastapi import FastAPI
from agent import graph
app = FastAPI()
@app.get("/")
async def ask():
    return await graph.ainvoke({})
""",
    "wsgi.py": """
from agent import graph
def app(environ, start_response):
    graph.invoke({})
""",
    "tasks.py": """
from celery import Celery, signals
from agent import graph
app = Celery(broker="memory://")
@app.task
def ask():
    graph.invoke({})
@signals.worker_ready.connect
def send(**_):
    ask.delay()
""",
    "test_agent.py": """
from agent import graph
def test_ask():
    graph.invoke({})
""",
}


@contextmanager
def launched(folder, command, env=(), limit='--budgets={"fetch": 1}', **options):
    """Yields a function that waits for the first incident."""
    log = folder / "incidents.jsonl"
    variables = {
        **os.environ,
        "PATH": os.pathsep.join([str(folder), str(BIN), os.environ["PATH"]]),
        **dict.fromkeys(("HOME", "TMPDIR", "XDG_STATE_HOME", "XDG_DATA_HOME"), str(folder)),
        **dict(env),
    }
    words = [
        BIN / "stallwatch",
        "run",
        limit,
        f"--incident-log={log}",
        *command.split(),
    ]
    program = subprocess.Popen(
        words,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )

    def logged():
        assert program.poll() is None
        return log.exists() and log.read_text().endswith("\n")

    try:
        yield lambda: until(logged, PATIENCE) and json.loads(log.read_text().splitlines()[0])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()


@pytest.mark.parametrize(
    "command",
    [
        "uvicorn web:app --fd {fd} --workers 2",
        "gunicorn web:app -b fd://{fd} -k uvicorn.workers.UvicornWorker --preload",
        "gunicorn wsgi:app -b fd://{fd} -k gevent",
        "celery -A tasks worker --pool prefork -c 1",
        "celery -A tasks worker --pool gevent",
        "pytest test_agent.py",
    ],
)
def test_a_hang_in_a_worker_is_reported_with_its_line(tmp_path, command):
    for name, source in {"agent.py": GRAPH, **APPS}.items():
        (tmp_path / name).write_text(source)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        launched(tmp_path, command.format(fd=server.fileno()), pass_fds=[server.fileno()]) as first,
        socket.create_connection(server.getsockname()) as client,
    ):
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")  # it waits for a worker
        [culprit] = first()["culprits"]
    assert culprit["where"] == line_with("stuck", tmp_path / "agent.py")


def test_a_scaffolded_crew_whose_model_hangs_is_reported(tmp_path, model):
    model.script = lambda request: Silence()
    env = {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": model.url, "OTEL_SDK_DISABLED": "true"}
    subprocess.run(
        [BIN / "crewai", "create", "crew", "demo"],
        cwd=tmp_path,
        env={**os.environ, **env, "CREWAI_DMN": "1", "HOME": str(tmp_path)},
        stdin=subprocess.DEVNULL,
        check=True,
    )
    project = tmp_path / "demo"
    # `crewai run` calls `uv run --no-sync python ...`. This environment stands in for its own.
    (project / ".venv").mkdir(exist_ok=True)
    (project / "uv.lock").touch()
    (project / "uv").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (project / "uv").chmod(0o755)
    with launched(project, "crewai run", env, "--stall-after=1") as first:
        incident = first()
    assert incident["kind"] == "stall"
    assert incident["culprits"][0]["where"] is None  # the project has no Python file
