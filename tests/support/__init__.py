"""What the tests share."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from stallwatch import Watchdog

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TESTING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "127.0.0.1,localhost",
    "no_proxy": "127.0.0.1,localhost",
}
PATIENCE = 30  # seconds; how long a test waits for what should come at once


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class Watched(Watchdog):
    """A watchdog that keeps what it reports."""

    def __init__(self, **options):
        self.events = []
        super().__init__(**{"on_incident": self.events.append, **options})

    def having(self, status):
        assert self.flush(PATIENCE)
        return [incident for incident in self.events if incident.status == status]

    @property
    def opened(self):
        return self.having("open")

    @property
    def resolved(self):
        return self.having("resolved")

    def wait_for(self, status="open", count=1):
        """The `count`th incident of this status, once there is one."""
        until(lambda: sum(incident.status == status for incident in self.events) >= count)
        return self.having(status)[count - 1]

    def advance(self, seconds, tick=0.1):
        """On a `Clock`: let time pass, with a look at every tick."""
        end = self.clock.now + seconds
        while self.clock.now < end:
            self.clock.now = min(self.clock.now + tick, end)
            self.look()


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def free_port():
    """For a server that can't choose its own. A closed connection lingers on it for a minute, in
    which only a server that asks for it by number can have it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
    ):
        server.accept()[0].close()
        return server.getsockname()[1]


def run_program(folder, source, *, before=(), after=(), env=None, timeout=8 * PATIENCE, **options):
    """Run `source` as app.py in a process of its own. `.incidents` holds its incident log."""
    (folder / "app.py").write_text(textwrap.dedent(source))
    log = folder / "incidents.jsonl"
    variables = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).parent.parent),
        "STALLWATCH_INCIDENT_LOG": str(log),
        "XDG_STATE_HOME": str(folder),
        "XDG_DATA_HOME": str(folder),
        **(env or {}),
    }
    command = [sys.executable, *before, "app.py", *after]
    done = subprocess.run(
        command,
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    lines = log.read_text().splitlines() if log.exists() else []
    done.incidents = [json.loads(line) for line in lines]
    return done


def line_with(marker, file):
    """`where` for the one line of a file that ends in `# marker`."""
    lines = Path(file).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return f"{Path(file).name}:{number}"
