"""An adapter: a table of the places in a framework, and of what each one is.

A place is written "module:Class.name". `a,b` gives several names. `Class*` takes in every
subclass, present or future. A leading `?` says that some supported versions lack the place.
With both, the class itself need not have the method that its subclasses define.
A place is wrapped once the program has imported its module, so attaching imports nothing.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from stallwatch.adapter.marks import Mark, Marks, RunId
from stallwatch.adapter.rows import AllOrNone, Compared
from stallwatch.adapter.running import Runner, shape_of
from stallwatch.adapter.seams import Seams, Wrapper, find, for_each_subclass, wrap_methods
from stallwatch.adapter.specs import Shape, Spec
from stallwatch.cpython.frames import count_as_ours
from stallwatch.cpython.loading import after_import, is_installed
from stallwatch.integrations import mcp
from stallwatch.model.errors import StallError
from stallwatch.model.guard import guarded, warn_once
from stallwatch.tracking.calls import Framework
from stallwatch.tracking.repeats.fingerprints import compare_by
from stallwatch.tracking.steps import Step
from stallwatch.watchdog import Watchdog

T = TypeVar("T")
Row = type[Spec] | Wrapper | Compared


@dataclass(frozen=True)
class _Place:
    name: str  # "module:Class.attribute"
    feature: str
    row: Row
    subclasses: bool
    optional: bool

    @property
    def module(self) -> str:
        return self.name.partition(":")[0]

    @property
    def needs(self) -> str:
        """What must be there for it to be wrapped."""
        return self.name.rpartition(".")[0] if self.optional and self.subclasses else self.name


def _places(written: str, feature: str, row: Row) -> Iterator[_Place]:
    module, _, path = written.removeprefix("?").partition(":")
    owner, dot, names = path.replace("*", "").rpartition(".")
    for name in names.split(","):
        place = f"{module}:{owner}{dot}{name.strip()}"
        yield _Place(place, feature, row, "*" in path, written.startswith("?"))


class Adapter(Seams):
    """`package` is the adapter's own, whose frames no alert blames. `versions` has the supported
    range of each distribution. The other arguments are those of `Framework`."""

    def __init__(
        self,
        framework: str,
        *,
        package: str | None = None,
        versions: Mapping[str, str] | None = None,
        error_type: type[StallError] = StallError,
        control_flow: Iterable[type[BaseException]] = (),
        pass_through: Iterable[str] = (),
        tool_callers: Iterable[str] = (),
        after_the_work: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        super().__init__(framework)
        self.versions = dict(versions or {})
        self.marks = Marks()
        self.traits = Framework(
            error_type=error_type,
            control_flow=tuple(control_flow),
            pass_through=tuple(pass_through),
            tool_callers=tuple(tool_callers),
            after_the_work=after_the_work or {},
        )
        self._groups: list[list[_Place]] = []  # each is wrapped as one
        self._attached = 0  # how many of them
        self._privates: dict[str, str] = {}
        self._lock = threading.Lock()
        if package:
            count_as_ours(package)

    def add(self, table: Mapping[str, Mapping[Any, Row]], *, at_once: bool = False) -> None:
        """Add rows, by feature. With `at_once` they don't wait for `attach`."""
        groups: list[list[_Place]] = []
        for feature, rows in table.items():
            places: list[_Place] = []
            for key, row in rows.items():
                if isinstance(key, type) and isinstance(row, Compared):
                    compare_by(key, row.reduce, message=row.message)
                else:
                    places += _places(key, feature, row)
            groups += [places] if isinstance(rows, AllOrNone) else [[each] for each in places]
        if at_once:
            self._groups[:0] = groups
            self._attached += len(groups)
            self._follow(groups)
        else:
            self._groups += groups

    def private(self, place: str, feature: str) -> Callable[..., Any]:
        """A reader for something private that `check` is to cover. It returns None if that is gone.

        For "module:Class.attribute" it takes an instance, and for anything else no argument.
        """
        optional, place = place.startswith("?"), place.removeprefix("?")
        if not optional:
            self._privates[place] = feature
        name = place.rpartition(".")[2]
        whole = functools.cache(lambda: find(place) if optional else self.get(place, feature))

        def read(owner: object = self) -> Any:
            if owner is self:
                return whole()
            value = getattr(owner, name, None)
            return self.read(owner, name, feature) if value is None and not optional else value

        return read

    def attach(self) -> None:
        """Put the wrappers in place. Nothing is watched by that alone."""
        if self._attached < len(self._groups):
            with self._lock:  # not held below, where it could cross with an import lock
                groups, self._attached = self._groups[self._attached :], len(self._groups)
            self._follow(groups)

    def install(self) -> None:
        """Watch every call that can start a run, with the default watchdog."""
        self.attach()
        self.marks.everything = True

    @property
    def everything(self) -> bool:
        return self.marks.everything

    def watch(self, target: T, watchdog: Watchdog | None = None, run_id: RunId | None = None) -> T:
        """Mark an object, so that its calls are watched."""
        self.marks.set(target, Mark(watchdog, run_id))
        self.attach()
        return target

    def mark_for(self, mark: Mark | None) -> Mark | None:
        """This mark, or without one the default mark after `install`."""
        return self.marks.or_default(mark)

    def probe(self) -> None:
        """Import all that the table names and fill `found`, for `stallwatch check`."""
        self.attach()
        unusable = set()  # they need an extra that the program doesn't have
        for module in dict.fromkeys(place.module for group in self._groups for place in group):
            if is_installed(module):
                try:
                    importlib.import_module(module)
                except ImportError:
                    unusable.add(module.rpartition(".")[0])
        for place, feature in self._privates.items():
            if _is_there(place) and place.partition(":")[0].rpartition(".")[0] not in unusable:
                self.verify(place, feature)

    def wrapper(self, spec: type[Spec], shape: Shape = "call") -> Wrapper:
        """Runs any function under a spec. `shape` is taken for one that is defined as plain."""

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            own = shape_of(original)
            runner = Runner(spec, original, self.traits, self.marks)
            return runner.wrapper(spec.shape or (shape if own == "call" else own))

        return wrap

    def begin(
        self, spec: type[Spec], original: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Step | None:
        """The new step for one call, not yet open, for a wrapper that runs it by itself."""
        call, step = Runner(spec, original, self.traits, self.marks).begin(args, kwargs)
        return step if step is not None and step.origin is call else None

    @functools.cached_property
    def unsupported(self) -> str | None:
        """What to tell the user, if a framework's version is outside the adapter's range."""
        from importlib.metadata import PackageNotFoundError, version

        from packaging.specifiers import SpecifierSet

        for name, supported in self.versions.items():
            try:
                installed = version(name)
            except PackageNotFoundError:
                continue
            if not SpecifierSet(supported).contains(installed, prereleases=True):
                return (
                    f"{name} {installed} is outside the supported range {supported}, so some hangs "
                    "may be missed; `stallwatch check` shows what still works"
                )
        return None

    def _follow(self, groups: list[list[_Place]]) -> None:
        with guarded("reading a framework's version"):
            if self.unsupported:
                warn_once(self.unsupported)
                self.quiet = True
        by_module: dict[str, list[list[_Place]]] = {}
        for group in groups:
            by_module.setdefault(group[0].module, []).append(group)
        for module, waiting in by_module.items():
            if is_installed(module):
                after_import(module, partial(self._put, waiting))
            elif _is_there(module):  # a version that has moved or dropped the module
                self._put(waiting)

    def _put(self, groups: list[list[_Place]]) -> None:
        for group in groups:
            with guarded(group[0].feature):
                group = [place for place in group if not place.optional or find(place.needs)]
                found = [self.get(place.needs, place.feature) for place in group]
                if all(each is not None for each in found):
                    for place in group:
                        self._put_one(place)

    def _put_one(self, place: _Place) -> None:
        row, value = place.row, find(place.name)
        if isinstance(row, Compared):
            compare_by(value, row.reduce, message=row.message)
            return
        is_spec = isinstance(row, type) and issubclass(row, Spec)
        wrapper: Any = self.wrapper(cast(type[Spec], row), shape_of(value)) if is_spec else row
        if not place.subclasses:
            self.replace(place.name, wrapper)
            return
        owner, _, name = place.name.rpartition(".")
        base, visit = find(owner), partial(wrap_methods, wrappers={name: wrapper})
        visit(base)
        for_each_subclass(base, visit)


def _is_there(place: str) -> bool:
    """Whether the package of a place is installed. If not, the program can't be using it."""
    return is_installed(place.partition(":")[0].partition(".")[0])


mcp.sessions.hold(Adapter)  # now, since an adapter may load its table only when it is used
