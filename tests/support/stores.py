"""Stores for tests, and real processes that share them.

Import the fixtures `place` (each back end in turn) and `fleet` into a test module or a conftest.
"""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from support import PATIENCE, free_port, until


class SqliteFile:
    def __init__(self, folder):
        self.path = folder / "store.db"
        self.url = f"sqlite://{self.path}"

    def restart(self):
        """Come back empty."""
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    @contextmanager
    def frozen(self):
        """Take no writes and give no answer, but keep the data."""
        with closing(sqlite3.connect(self.path, PATIENCE, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    def damage(self, process, key, body):
        with closing(sqlite3.connect(self.path, PATIENCE, isolation_level=None)) as db:
            query = "UPDATE sw1_records SET body = ? WHERE process = ? AND key = ?"
            db.execute(query, (body, process, key))

    def stop(self):
        pass


class RedisServer:
    """A redis-server of its own, on a free loopback port."""

    def __init__(self, folder, *options):
        if shutil.which("redis-server") is None:
            reason = "redis-server is not installed (on Debian: apt-get install redis-server)"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), *options]
        self.start()

    def start(self):
        self._server = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        until(self._listens)

    def _listens(self):
        assert self._server.poll() is None, "redis-server did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self._server.kill()
        self._server.wait()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def frozen(self):
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)

    def client(self):
        import redis

        return redis.Redis("127.0.0.1", self.port)

    def damage(self, process, key, body):
        with self.client() as client:
            client.hset(f"stallwatch:1:records:{process}", key, body)


BACK_ENDS = {"sqlite": SqliteFile, "redis": RedisServer}


class Fleet:
    """Starts processes on one store, and ends them all at the close."""

    def __init__(self, folder, url):
        self.folder, self.url, self._started = folder, url, []

    def program(self, source, *arguments, env=None):
        """Run `source` with the store set. `.incidents()` reads its log, `.output()` the rest."""
        script = self.folder / f"app{len(self._started)}.py"
        script.write_text(textwrap.dedent(source))
        return self._start([str(script), *arguments], env)

    def monitor(self, *flags):
        monitor = self._start(["-m", "stallwatch", "monitor", *flags], None)
        until(lambda: "monitoring" in monitor.output() or monitor.poll() is not None)
        assert monitor.poll() is None, monitor.output()
        return monitor

    def _start(self, arguments, env):
        log = self.folder / f"incidents{len(self._started)}.jsonl"
        output = log.with_suffix(".out")
        variables = {
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parent.parent),
            "STALLWATCH_STORE": self.url,
            "STALLWATCH_INCIDENT_LOG": str(log),
            **(env or {}),
        }
        with output.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=self.folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

        def incidents(kind=None, status="open"):
            lines = log.read_text().split("\n")[:-1] if log.exists() else []
            found = map(json.loads, lines)
            return [i for i in found if i["status"] == status and kind in (None, i["kind"])]

        process.incidents, process.output = incidents, output.read_text
        self._started.append(process)
        return process

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(params=BACK_ENDS)
def place(request, tmp_path):
    """An empty store, at `place.url`."""
    made = BACK_ENDS[request.param](tmp_path)
    yield made
    made.stop()


@pytest.fixture
def fleet(place, tmp_path):
    with closing(Fleet(tmp_path, place.url)) as made:
        yield made
