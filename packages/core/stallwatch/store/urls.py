"""The `store` setting."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from stallwatch.model.errors import SettingError
from stallwatch.store.base import Store

_FORMS = "local, sqlite:///path, redis://host, rediss://host or unix:///path"


def open_store(url: str) -> Store:
    """Check the setting and return its store, which connects when it is first used."""
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    try:
        if scheme == "local" and not separator:
            return _local()
        if scheme == "sqlite" and separator:
            return _sqlite(rest)
        if scheme in ("redis", "rediss", "unix", "valkey", "valkeys") and separator:
            return _redis(f"{scheme.replace('valkey', 'redis')}://{rest}")
        raise ValueError(f"expected {_FORMS}")
    except (ValueError, OSError, RuntimeError) as error:
        raise SettingError(f"store: {error}") from None


def _local() -> Store:
    from platformdirs import user_state_path

    return _at(user_state_path("stallwatch", appauthor=False) / "store.db")


def _sqlite(rest: str) -> Store:
    if not rest.startswith("/") or not rest.strip("/") or rest.endswith(":memory:"):
        raise ValueError("expected sqlite:/// and a file's path, as in sqlite:///var/tmp/runs.db")
    return _at(_path(rest))


def _path(rest: str) -> Path:
    path = "/" + rest.lstrip("/")
    # The path is absolute, unless it starts with ./ or ../ or ~ or a Windows drive.
    relative = path.startswith(("/./", "/../", "/~")) or path[2:3] == ":"
    return Path(path[1:] if relative else path)


def anchored(url: str) -> str:
    """The same store, from whichever directory it is opened."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() == "sqlite" and rest.startswith("/") and rest.lstrip("/").startswith("."):
        return f"sqlite:///{_path(rest).absolute().as_posix().lstrip('/')}"
    return url


def _at(path: Path) -> Store:
    from stallwatch.model.settings import writable_file
    from stallwatch.store.sqlite import SqliteStore

    return SqliteStore(writable_file(path))


def _redis(url: str) -> Store:
    if find_spec("redis") is None:
        raise ValueError('Redis needs the extra "redis": pip install "stallwatch[redis]"')
    from stallwatch.store.redis import RedisStore

    return RedisStore(url)
