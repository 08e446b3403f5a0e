"""A program that hangs in many real clients at once, and prints each incident.

    python hangs.py POSTGRES_DSN REDIS_PORT [word ...]

Each case sets itself up, yields, and then hangs at its `# here`. They share one process because
none of them ever ends.
"""

import asyncio
import fcntl
import inspect
import logging
import multiprocessing
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import Context

import psutil

from support import Clock, Watched, until
from support.idle_time import settle

CASES = []
case = CASES.append


@case
def psycopg_lock():
    import psycopg

    holder, waiter = psycopg.connect(DSN), psycopg.connect(DSN)
    holder.execute("select pg_advisory_lock(1)")
    yield
    waiter.execute("select pg_advisory_lock(1)")  # here


@case
def psycopg_bounded():
    import psycopg

    connection = psycopg.connect(DSN, options="-c statement_timeout=1h")
    yield
    connection.execute("select pg_sleep(600)")  # here


@case
def psycopg_connect():
    import psycopg

    yield
    psycopg.connect(f"postgresql://me:hunter2@{MUTE}/db")  # here


@case
async def psycopg_async():
    import psycopg

    connection = await psycopg.AsyncConnection.connect(DSN)
    yield
    await connection.execute("select pg_sleep(600)")  # here


@case
def psycopg_pool_empty():
    from psycopg_pool import ConnectionPool

    pool = ConnectionPool(DSN, min_size=1, max_size=1, timeout=600, open=True)
    kept = pool.getconn()
    yield kept
    pool.getconn()  # here


@case
async def asyncpg_query():
    import asyncpg

    connection = await asyncpg.connect(DSN)
    yield
    await connection.fetch("select pg_sleep(600)")  # here


@case
async def asyncpg_bounded():
    import asyncpg

    connection = await asyncpg.connect(DSN, command_timeout=900)
    yield
    await connection.execute("select pg_sleep(600)")  # here


@case
async def asyncpg_pool_empty():
    import asyncpg

    pool = await asyncpg.create_pool(DSN, min_size=1, max_size=1)
    kept = await pool.acquire()
    yield kept
    await pool.acquire()  # here


@case
def sqlalchemy_query():
    from sqlalchemy import create_engine, text

    connection = create_engine(DSN.replace("postgresql", "postgresql+psycopg")).connect()
    yield
    connection.execute(text("select pg_sleep(600)"))  # here


@case
async def sqlalchemy_async():
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine

    connection = await create_async_engine(
        DSN.replace("postgresql", "postgresql+asyncpg")
    ).connect()
    yield
    await connection.execute(text("select pg_sleep(600)"))  # here


@case
def sqlalchemy_pool_empty():
    from sqlalchemy import create_engine

    url = DSN.replace("postgresql", "postgresql+psycopg")
    engine = create_engine(url, pool_size=1, max_overflow=0, pool_timeout=600)
    kept = engine.connect()
    yield kept
    engine.connect()  # here


def locked_database(name):
    holder = sqlite3.connect(f"{FOLDER}/{name}.db")
    holder.execute("begin exclusive")
    return holder, f"{FOLDER}/{name}.db"


@case
def sqlite_locked():
    holder, path = locked_database("sync")
    yield holder
    sqlite3.connect(path, timeout=600).execute("create table t (x)")  # here


@case
async def aiosqlite_locked():
    import aiosqlite

    holder, path = locked_database("async")
    connection = await aiosqlite.connect(path, timeout=600)
    yield holder
    await connection.execute("create table t (x)")  # here


@case
def redis_pop():
    import redis

    client = redis.Redis("127.0.0.1", REDIS, socket_timeout=None)
    yield
    client.blpop("jobs")  # here


@case
async def redis_async():
    import redis.asyncio

    client = redis.asyncio.Redis(host="127.0.0.1", port=REDIS, socket_timeout=600)
    yield
    await client.blpop("jobs")  # here


@case
def redis_lock():
    import redis

    client = redis.Redis("127.0.0.1", REDIS)
    client.lock("report").acquire()
    yield
    client.lock("report", sleep=600).acquire()  # here


@case
def mongodb():
    import pymongo

    client = pymongo.MongoClient(f"mongodb://me:hunter2@{MUTE}", serverSelectionTimeoutMS=600_000)
    yield
    client.shop.orders.find_one()  # here


def grpc_server():
    import grpc

    server = grpc.server(ThreadPoolExecutor(1))
    never = grpc.unary_unary_rpc_method_handler(lambda *_: threading.Event().wait())
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("a.B", {"C": never})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, f"127.0.0.1:{port}"


@case
def grpc_call():
    import grpc

    server, target = grpc_server()
    channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])
    yield server
    channel.unary_unary("/a.B/C")(b"")  # here


@case
async def grpc_async():
    import grpc

    server, target = grpc_server()
    channel = grpc.aio.insecure_channel(target, [("grpc.enable_http_proxy", 0)])
    yield server
    await channel.unary_unary("/a.B/C")(b"", timeout=600)  # here


@case
def urllib_get():
    yield
    urllib.request.urlopen(f"http://{MUTE}/hunter2")  # here


def unobserved(call):
    """On a thread that is in no step, where only the stack tells of a request."""
    return ThreadPoolExecutor(1).submit(Context().run, call).result()


@case
def requests_get():
    import requests

    yield
    unobserved(lambda: requests.get(f"http://{MUTE}/hunter2"))  # here


@case
def botocore_get():
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "hunter2"}
    config = Config(read_timeout=600, region_name="us-east-1")
    client = boto3.client("s3", endpoint_url=f"http://{MUTE}", config=config, **keys)
    yield
    unobserved(lambda: client.list_buckets())  # here


@case
def aiohttp_get():
    import aiohttp

    async def get():
        async with aiohttp.ClientSession() as session:
            await session.get(f"http://{MUTE}/hunter2")  # here

    yield
    unobserved(lambda: asyncio.run(get()))


@case
def playwright_script():
    from playwright.sync_api import sync_playwright

    browser = sync_playwright().start().chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page()
    yield
    page.evaluate("new Promise(() => {})")  # here


@case
def process_pool():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(int).result()
    yield
    pool.submit(time.sleep, 600).result()  # here


@case
def multiprocessing_pool():
    pool = multiprocessing.get_context("spawn").Pool(1)
    pool.apply(int)
    yield
    pool.apply(time.sleep, [600])  # here


@case
def file_lock():
    with open(f"{FOLDER}/lock", "w") as holder, open(f"{FOLDER}/lock") as waiter:
        fcntl.flock(holder, fcntl.LOCK_EX)
        yield
        fcntl.flock(waiter, fcntl.LOCK_EX)  # here


@case
def unknown_on_a_socket():
    import kombu

    connection = kombu.Connection(f"amqp://me:hunter2@{MUTE}", connect_timeout=None)
    yield
    connection.connect()  # here


@case
def unknown_on_a_queue():
    import billiard

    jobs = billiard.Queue()
    yield
    jobs.get()  # here


def start(dog, function, runs):
    def hang():
        steps = function()
        next(steps)
        with dog.run(function.__name__) as run:
            runs.append(run)
            next(steps)

    async def hang_async():
        steps = function()
        await anext(steps)
        with dog.run(function.__name__) as run:
            runs.append(run)
            await anext(steps)

    is_async = inspect.isasyncgenfunction(function)
    threading.Thread(target=(lambda: asyncio.run(hang_async())) if is_async else hang).start()


def main(words):
    logging.getLogger("stallwatch").addHandler(logging.NullHandler())
    dog, runs = Watched(clock=Clock(), stall_after=10), []
    for function in CASES:
        if any(word in function.__name__ for word in words):
            count = len(runs)
            start(dog, function, runs)
            until(lambda count=count: len(runs) > count, patience=90)
    seen = []
    while len(seen) < 3 or not seen[-3] == seen[-2] == seen[-1]:  # until all have come to rest
        time.sleep(0.3)
        settle()
        seen.append([dog.engine.dump(run).culprits[0].reason for run in runs])
    dog.advance(11, tick=11)
    for incident in dog.opened:
        print(incident.to_json(), flush=True)


if __name__ == "__main__":
    DSN, REDIS, FOLDER = sys.argv[1], int(sys.argv[2]), tempfile.mkdtemp()
    listener = socket.create_server(("127.0.0.1", 0))  # takes connections, and never answers
    MUTE = "{}:{}".format(*listener.getsockname())
    try:
        main(sys.argv[3:] or [""])
    except BaseException:
        sys.excepthook(*sys.exc_info())
    for child in psutil.Process().children(recursive=True):
        child.kill()
    shutil.rmtree(FOLDER)
    os._exit(0)
