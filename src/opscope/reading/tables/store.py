"""Parts joined into one DuckDB database, which spills to disk instead of outgrowing memory."""

import contextlib
import copy
import ctypes
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import duckdb
import numpy as np
from numpy.typing import NDArray

from opscope.errors import OpscopeError
from opscope.formats.secrets import mask_text
from opscope.reading.tables.dimensions import Dimensions
from opscope.reading.tables.part import Columns, Part
from opscope.reading.tables.progress import hide_progress_bar, interruptible
from opscope.reading.tables.schema import TABLES

MEMORY_LIMIT = "500MB"
ALL_TIME = -(2**62), 2**62
_LEAST_ROWS_AT_ONCE = 250_000  # two of DuckDB's row groups, which it fills side by side

_SQL_TYPES = {
    "int8": "TINYINT",
    "int16": "SMALLINT",
    "int32": "INTEGER",
    "int64": "BIGINT",
    "float64": "DOUBLE",
}
_Derived = TypeVar("_Derived")
_OPEN: "weakref.WeakSet[Store]" = weakref.WeakSet()


@contextlib.contextmanager
def _room_errors() -> Iterator[None]:
    try:
        yield
    except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
        raise OpscopeError(
            f"there was no room to work on these events ({str(error).splitlines()[0]}). Set TMPDIR to a "
            f"folder with more free space than {tempfile.gettempdir()}, or read fewer sources at once."
        ) from error


class Store:
    """The event tables of `schema.py`, in the SQL schema `raw`, which queries here see without a prefix.

    Text stays in `dimensions`, on the Python side, where any name survives unchanged. Queries group by
    number and look the text up afterwards. For filters, SQL also has the numeric side of two dimensions:
    `names(id, kind)` and `tracks(id, process, on_device)`.
    """

    def __init__(self) -> None:
        self.dimensions = Dimensions()
        self.sources: list[str] = []  # as the user named them
        self.complete = True
        self.warnings: list[str] = []
        self.row_counts = dict.fromkeys(TABLES, 0)
        self.window = ALL_TIME  # only the phases that lie in it make steps and stages
        self._derived: dict[object, Any] = {}
        self._dimensions_stale = True
        self._waiting: dict[str, list[Columns]] = {}
        self._waiting_rows: Counter[str] = Counter()
        spill = tempfile.mkdtemp(prefix="opscope-")
        self._remove_spill = weakref.finalize(self, shutil.rmtree, spill, ignore_errors=True)
        self._db = duckdb.connect(
            config={
                "memory_limit": MEMORY_LIMIT,
                "temp_directory": spill,
                "autoinstall_known_extensions": False,
                "preserve_insertion_order": False,
            }
        )
        _OPEN.add(self)
        hide_progress_bar(self._db)
        self._db.execute("CREATE SCHEMA raw; USE raw")
        for table, columns in TABLES.items():
            typed = ", ".join(f'"{name}" {_SQL_TYPES[c.dtype]} DEFAULT 0' for name, c in columns.items())
            self._db.execute(f"CREATE TABLE {table} ({typed})")

    def add(self, part: Part) -> None:
        merged = self.dimensions.merge(part.dimensions)
        numbering = {dimension: np.array(ids, np.int32) for dimension, ids in merged.items()}
        for table, columns in part.batches:
            renumbered = {}
            for name, values in columns.items():
                dtype, dimension = TABLES[table][name]
                if dimension in numbering:
                    values = numbering[dimension][values]
                renumbered[name] = np.ascontiguousarray(values, dtype)
            self._queue(table, renumbered)
        self.complete &= part.complete
        self.warnings += [own for own in map(mask_text, part.warnings) if own not in self.warnings]
        for process in part.dimensions.processes:
            process.mask_secrets()
        self._derived.clear()
        self._dimensions_stale = True

    @property
    def db(self) -> duckdb.DuckDBPyConnection:
        for table in list(self._waiting):
            self._insert_waiting(table)
        if self._dimensions_stale:
            self._dimensions_stale = False
            self._publish_dimensions()
        return self._db

    def rows(self, query: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        with _room_errors(), interruptible(self._db):
            return self.db.execute(query, parameters).fetchall()

    def columns(self, query: str, parameters: Sequence[object] = ()) -> dict[str, NDArray[Any]]:
        with _room_errors(), interruptible(self._db):
            return cast("dict[str, NDArray[Any]]", self.db.execute(query, parameters).fetchnumpy())

    def define(self, table: str, columns: Columns) -> None:
        """Make a small table of an analysis' own available to its queries, replacing any of that name."""
        self._db.register("incoming", {name: np.ascontiguousarray(v) for name, v in columns.items()})
        with interruptible(self._db):
            self._db.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT * FROM incoming")
        self._db.unregister("incoming")

    def derived(self, compute: Callable[["Store"], _Derived]) -> _Derived:
        """`compute(self)`, worked out once however many views need it."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return cast(_Derived, self._derived[compute])

    def within(self, window: tuple[int, int], *shared: Callable[["Store"], object]) -> "Store":
        """The same tables, with that `window`. All but `shared` is derived anew. Keep this store alive."""
        narrow = copy.copy(self)
        narrow.window, narrow._derived = window, {compute: self.derived(compute) for compute in shared}
        return narrow

    @property
    def in_window(self) -> str:
        """An SQL condition."""
        return f"start >= {self.window[0]} AND start + dur <= {self.window[1]}"

    def _queue(self, table: str, columns: Columns) -> None:
        """Each insertion costs milliseconds, which would add up over hundreds of small processes."""
        if count := len(next(iter(columns.values()))):
            if table in self._waiting and self._waiting[table][0].keys() != columns.keys():
                self._insert_waiting(table)
            self.row_counts[table] += count
            self._waiting.setdefault(table, []).append(columns)
            self._waiting_rows[table] += count
            if self._waiting_rows[table] >= _LEAST_ROWS_AT_ONCE:
                self._insert_waiting(table)

    def _insert_waiting(self, table: str) -> None:
        first, *others = batches = self._waiting.pop(table)
        del self._waiting_rows[table]
        joined = (
            {name: np.concatenate([batch[name] for batch in batches]) for name in first} if others else first
        )
        self._db.register("incoming", joined)
        with _room_errors(), interruptible(self._db):
            self._db.execute(f"INSERT INTO {table} BY NAME SELECT * FROM incoming")
        self._db.unregister("incoming")

    def _publish_dimensions(self) -> None:
        names, tracks = self.dimensions.names, self.dimensions.tracks
        self.define(
            "names",
            {
                "id": np.arange(1, len(names) + 1, dtype=np.int32),
                "kind": np.array([name.kind for name in names], np.int8),
            },
        )
        self.define(
            "tracks",
            {
                "id": np.arange(1, len(tracks) + 1, dtype=np.int32),
                "process": np.array([track.process for track in tracks], np.int32),
                "on_device": np.array([track.device is not None for track in tracks], np.bool_),
            },
        )


def _leave_to_the_parent() -> None:
    """A forked child, such as a DataLoader's worker, has none of DuckDB's threads, and crashes if it collects
    a connection that would join them."""
    for store in list(_OPEN):
        store._remove_spill.detach()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
    _OPEN.clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
