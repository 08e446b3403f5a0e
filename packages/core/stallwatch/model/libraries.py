"""What is known about the libraries that programs wait in: what each talks to, and its timeout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

# A way to find a value in the library's frames. Either a path from one of their variables, such as
# "self.pool.timeout", or a function that is given a reader of such paths. None means "not found".
Lookup = str | Callable[[Callable[[str], object]], object]


@dataclass(frozen=True)
class Library:
    """One row of the table. A plugin adds rows with the hook `stallwatch_libraries`."""

    code: tuple[str, ...]  # its packages, modules, classes or functions, by dotted name
    waits_for: str  # completes "waits for ..."
    check: str  # the first thing to do
    set_timeout: str  # left out of the advice if one is set
    kind: str = "socket"  # the incident's `blocked_on`
    peer: tuple[Lookup, ...] = ()  # a string or (host, port), for when no socket shows it
    timeout: tuple[Lookup, ...] = ()  # seconds, a timedelta, or True

    def __post_init__(self) -> None:
        for name in ("code", "peer", "timeout"):
            if not isinstance(value := getattr(self, name), tuple | list):  # one needs no tuple
                object.__setattr__(self, name, (value,))


def _statement_timeout(read: Callable[[str], object]) -> object:
    options, settings = read("self.pgconn.options"), read("self._params.server_settings")
    given = type(options) is bytes and b"statement_timeout" in options
    return given or (type(settings) is dict and "statement_timeout" in settings) or None


def _grpc_deadline(read: Callable[[str], object]) -> object:
    remaining = read("self._cython_call.time_remaining")  # a method in C, which only subtracts
    return callable(remaining) and remaining(read("self._cython_call")) is not None


def _host_and_port(owner: str) -> Lookup:
    return lambda read: (host := read(f"{owner}.host")) and (host, read(f"{owner}.port"))


_QUERY = "look for a lock or a slow query in pg_stat_activity, or else for a dropped connection"
_POOL = "find who keeps the pool's connections, or make the pool larger"
_SERVER = "check that server"

# The first row that matches a stack is taken, so a client comes before what it is built on.
LIBRARIES = (
    Library(
        ("psycopg_pool",), "a free connection in a Postgres pool", _POOL,
        "give the pool a timeout=", "lock", timeout=("timeout",),
    ),
    Library(
        ("asyncpg.pool.Pool._acquire",), "a free connection in a Postgres pool", _POOL,
        "pass timeout= to acquire()", "lock", timeout=("timeout",),
    ),
    Library(
        ("sqlalchemy.util.queue",), "a free connection in SQLAlchemy's pool", _POOL,
        "give the engine a pool_timeout=", "lock", timeout=("timeout",),
    ),
    Library(
        ("psycopg", "psycopg2"), "Postgres", _QUERY,
        "connect with statement_timeout, connect_timeout and tcp_user_timeout",
        peer=(_host_and_port("self.pgconn"),), timeout=(_statement_timeout,),
    ),
    Library(
        ("asyncpg",), "Postgres", _QUERY, "pass command_timeout= when you connect",
        peer=("self._addr", "self._connection._addr", "addr"),
        timeout=("timeout", "self._config.command_timeout",
                 "self._connection._config.command_timeout", _statement_timeout),
    ),
    Library(
        ("sqlite3", "aiosqlite"), "SQLite",
        "look for a connection that has left a write transaction open, or for a slow query",
        "", "lock",
    ),
    Library(
        ("redis.connection.BlockingConnectionPool.get_connection",
         "redis.asyncio.connection.BlockingConnectionPool.get_connection"),
        "a free connection in a Redis pool", _POOL, "give the pool a timeout=", "lock",
        timeout=("self.timeout",),
    ),
    Library(
        ("redis.lock.Lock.acquire", "redis.asyncio.lock.Lock.acquire"), "a lock in Redis",
        "find who holds that key", "pass blocking_timeout= to lock()", "lock",
        timeout=("blocking_timeout",),
    ),
    Library(
        ("redis",), "Redis", "look for a blocking command or a dropped connection in CLIENT LIST",
        "pass socket_timeout= to the client", peer=(_host_and_port("self"),),
        timeout=("self.socket_timeout", "self._socket_timeout"),
    ),
    Library(
        ("pymongo", "motor"), "MongoDB", "check that server, and its db.currentOp()",
        "pass timeoutMS= to the client",
        peer=("self.address", "conn.address", lambda read: _first(read("self._settings._seeds"))),
        timeout=("self._timeout",),
    ),
    Library(
        ("filelock", "portalocker"), "a lock on a file",
        "find the process that holds it, with lslocks", "pass timeout= to the lock", "lock",
    ),
    Library(
        ("celery.result",), "a Celery task's result",
        "check that a worker is up, and serves that task's queue", "pass timeout= to get()",
        "future", timeout=("timeout",),
    ),
    Library(
        ("grpc",), "a gRPC server", _SERVER, "pass timeout= to the call",
        peer=("state.target", "self._state.target"),
        timeout=("timeout", _grpc_deadline),
    ),
    Library(
        ("mcp", "autogen_ext.tools.mcp"), "an MCP server", "look at that server's log",
        "see that the session has a read_timeout_seconds", "mcp",
        timeout=("request_read_timeout_seconds", "self._session_read_timeout_seconds",
                 "self._server_params.read_timeout_seconds",
                 "self.server_params.read_timeout_seconds"),
    ),
    Library(
        ("playwright",), "the browser", "look at what the page is doing",
        "give the call a timeout=, or for evaluate(), give the script one",
        "subprocess", timeout=(lambda read: read("timeout") and True,),
    ),
    Library(
        ("httpcore._sync.connection_pool.PoolRequest",
         "httpcore2._sync.connection_pool.PoolRequest",
         "httpcore._async.connection_pool.AsyncPoolRequest",
         "httpcore2._async.connection_pool.AsyncPoolRequest",
         "urllib3.connectionpool.HTTPConnectionPool._get_conn",
         "aiohttp.connector.BaseConnector._wait_for_available_connection"),
        "a free connection in the HTTP pool",
        "look for replies that are never read or closed, or make the pool larger",
        "give the pool a timeout", "http", timeout=("timeout.connect", "timeout"),
    ),
    Library(
        ("botocore",), "an HTTP reply", _SERVER,
        "pass config=Config(read_timeout=...) to the AWS client", "http",
    ),
    Library(
        ("openai", "anthropic"), "an HTTP reply", _SERVER, "pass timeout= to the model client",
        "http", timeout=("timeout",),
    ),
    Library(("requests",), "an HTTP reply", _SERVER, "pass timeout= to the request", "http"),
    Library(
        ("aiohttp",), "an HTTP reply", _SERVER,
        "pass timeout=ClientTimeout(total=...) to the session", "http",
        timeout=("real_timeout.total", "real_timeout.sock_read"),
    ),
    Library(
        ("http.client", "urllib.request", "urllib3", "httpx", "httpx2", "httpcore", "httpcore2"),
        "an HTTP reply", _SERVER, "pass timeout= to the client", "http", timeout=("timeout",),
    ),
)  # fmt: skip


def _first(values: object) -> object:
    return next(iter(values), None) if isinstance(values, set | list) else None
