"""Hangs inside real clients, against real servers, and what each alert says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.postgres import postgres  # noqa: F401
from support.stores import RedisServer

PROGRAM = Path(__file__).with_name("hangs.py")
HOST = r"127\.0\.0\.1:\d+"
pytestmark = pytest.mark.xdist_group("libraries")

# A case -> its kind of wait, a pattern for its detail, and the timeout to advise, if none is set.
EXPECTED = {
    "psycopg_lock": ("socket", rf"Postgres at {HOST}, inside psycopg\.", "statement_timeout"),
    "psycopg_bounded": ("socket", rf"Postgres at {HOST}.*with a timeout", None),
    "psycopg_connect": ("socket", rf"Postgres.* {HOST}, inside .*connect", "connect_timeout"),
    "psycopg_async": ("socket", rf"Postgres at {HOST}", "statement_timeout"),
    "psycopg_pool_empty": ("lock", "free connection in a Postgres pool.*of 10m", None),
    "asyncpg_query": ("socket", rf"Postgres at {HOST}, inside asyncpg\.", "command_timeout"),
    "asyncpg_bounded": ("socket", rf"Postgres at {HOST}.*timeout of 15m", None),
    "asyncpg_pool_empty": ("lock", "free connection in a Postgres pool", "timeout= to acquire"),
    "sqlalchemy_query": ("socket", rf"Postgres at {HOST}, inside sqlalchemy", "statement_timeout"),
    "sqlalchemy_async": ("socket", rf"Postgres at {HOST}, inside sqlalchemy", "command_timeout"),
    "sqlalchemy_pool_empty": ("lock", "SQLAlchemy's pool.*of 10m", None),
    "sqlite_locked": ("lock", "waits for SQLite", None),
    "aiosqlite_locked": ("lock", "waits for SQLite, inside aiosqlite", None),
    "redis_pop": ("socket", rf"Redis at {HOST}.*blpop, and no timeout is set", "socket_timeout"),
    "redis_async": ("socket", rf"Redis at {HOST}.*of 10m", None),
    "redis_lock": ("lock", "a lock in Redis", "blocking_timeout"),
    "mongodb": ("socket", rf"MongoDB at {HOST}, inside pymongo.Collection.find_one", "timeoutMS"),
    "grpc_call": ("socket", rf"gRPC server at {HOST}", "timeout= to the call"),
    "grpc_async": ("socket", "gRPC server.*with a timeout", None),
    "urllib_get": ("http", rf"reply from {HOST}, and no timeout is set", "timeout= to the client"),
    "requests_get": ("http", rf"{HOST}, inside requests.get, and no", "timeout= to the request"),
    "botocore_get": ("http", rf"{HOST}, inside botocore.*of 10m", None),
    "aiohttp_get": ("http", rf"{HOST}, inside aiohttp.*with a timeout", None),
    "playwright_script": ("subprocess", "the browser, inside playwright.Page.evaluate", "timeout="),
    "process_pool": ("subprocess", r"process pool, run by python\S* \(pid", "with a timeout"),
    "multiprocessing_pool": ("subprocess", r"process pool, run by python", "with a timeout"),
    "file_lock": ("lock", "a lock on a file", None),
    "unknown_on_a_socket": ("socket", rf"{HOST}, inside kombu.Connection.connect", "of amqp"),
    "unknown_on_a_queue": ("subprocess", "inside billiard.Queue.get$", "of billiard"),
}


@pytest.fixture(scope="module")
def incidents(postgres, tmp_path_factory):  # noqa: F811
    redis = RedisServer(tmp_path_factory.mktemp("redis"))
    variables = {"PYTHONPATH": str(PROGRAM.parent.parent), "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, PROGRAM, postgres.dsn, str(redis.port)]
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=170)
    finally:
        redis.stop()
    assert done.stdout, done.stderr.decode()
    return {each["run"]: each for each in map(json.loads, done.stdout.splitlines())}


def marked_line(case):
    lines = PROGRAM.read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if f"def {case}(" in line)
    return next(n for n, line in enumerate(lines, 1) if n > start and line.endswith("# here"))


@pytest.mark.parametrize("case", EXPECTED)
def test_an_alert_names_the_service_the_line_and_the_timeout_that_is_missing(incidents, case):
    kind, detail, timeout = EXPECTED[case]
    [culprit], advice = incidents[case]["culprits"], incidents[case]["advice"]
    assert (culprit["blocked_on"], culprit["where"]) == (kind, f"hangs.py:{marked_line(case)}")
    assert re.search(detail, culprit["detail"])
    assert timeout in advice if timeout else "timeout" not in advice
    assert bool(re.fullmatch(HOST, culprit["peer"] or "")) == (HOST in detail)
    assert not re.search("hunter2|computing|nobody has set", json.dumps(incidents[case]))
