"""A real Postgres server on loopback. Import the fixture `postgres` into a test module."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import PATIENCE, free_port, until


class PostgresServer:
    def __init__(self, tools):
        # Not under pytest's own folder, which the user `postgres` may not enter.
        self._folder = tempfile.mkdtemp(prefix="stallwatch-postgres-")
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": self._folder}
        if os.geteuid() == 0:  # Postgres refuses to run as root
            shutil.chown(self._folder, "postgres")
            options["user"] = "postgres"
        data = ["-D", self._folder]
        subprocess.run([tools / "initdb", "-N", "-U", "postgres", *data], check=True, **options)
        self.port = free_port()
        self.dsn = f"postgresql://postgres:hunter2@127.0.0.1:{self.port}/postgres"
        address = ["-h", "127.0.0.1", "-p", str(self.port)]
        self._server = subprocess.Popen(
            [tools / "postgres", *data, *address, "-F", "-k", ""], **options
        )
        until(lambda: subprocess.run([tools / "pg_isready", *address], **options).returncode == 0)

    def stop(self):
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait(PATIENCE)
        shutil.rmtree(self._folder)


@pytest.fixture(scope="module")
def postgres():
    """Has `dsn` and `port`. Any password is accepted, so the one in `dsn` is there to be leaked."""
    tools = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if tools is None:
        reason = "Postgres is not installed (on Debian: apt-get install postgresql)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    server = PostgresServer(tools)
    yield server
    server.stop()
