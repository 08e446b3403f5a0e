"""The `store` setting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from stallwatch.model.errors import SettingError
from stallwatch.model.extras import how_to_get
from stallwatch.model.settings import writable_file

if TYPE_CHECKING:
    from stallwatch.store.base import Store

_FORMS = "local, sqlite:///path, redis://host, rediss://host or unix:///path"
_REDIS = ("redis://", "rediss://", "unix://", "valkey://", "valkeys://")


def open_store(url: str) -> Store:
    """Check the setting and return its store, which connects when it is first used."""
    if is_redis(url):
        return _redis(url)
    from stallwatch.store.sqlite import SqliteStore

    return SqliteStore(file_of(url))


def is_redis(url: str) -> bool:
    return url.strip().lower().startswith(_REDIS)


def file_of(url: str) -> Path:
    """Check the setting of a store that is a file."""
    scheme, separator, rest = url.strip().partition("://")
    with _as_setting_error():
        if scheme.lower() == "local" and not separator:
            from platformdirs import user_state_path

            return writable_file(user_state_path("stallwatch", appauthor=False) / "store.db")
        if scheme.lower() != "sqlite" or not separator:
            raise ValueError(f"expected {_FORMS}")
        if not rest.startswith("/") or not rest.strip("/") or rest.endswith(":memory:"):
            raise ValueError(
                "expected sqlite:/// and a file's path, as in sqlite:///var/tmp/runs.db"
            )
        return writable_file(_path(rest))


@contextmanager
def _as_setting_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        raise SettingError(f"store: {error}") from None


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


@_as_setting_error()
def _redis(url: str) -> Store:
    if find_spec("redis") is None:
        raise ValueError(f"redis-py is not installed; {how_to_get('redis')}")
    from stallwatch.store.redis import RedisStore

    scheme, _, rest = url.strip().partition("://")
    return RedisStore(f"{scheme.lower().replace('valkey', 'redis')}://{rest}")
