"""What the commands that read a store share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

import click

from stallwatch.errors import SettingError
from stallwatch.settings import variable
from stallwatch.store.base import Store, StoreError
from stallwatch.store.urls import open_store

store_option = click.option(
    "--store",
    metavar="URL",
    envvar=variable("store"),
    default="local",
    callback=lambda _context, _option, url: url.strip() or "local",
    help=f"local (the default), sqlite:///path or redis://host. [{variable('store')}]",
)


@contextmanager
def opened(url: str) -> Iterator[Store]:
    try:
        with closing(open_store(url)) as store:
            yield store
    except SettingError as error:
        raise click.UsageError(str(error)) from None
    except StoreError as error:
        raise click.ClickException(str(error)) from None
