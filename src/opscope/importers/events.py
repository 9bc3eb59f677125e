"""A Chrome trace's events sorted by what they are, before any dialect gives them a meaning."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opscope.importers import text
from opscope.importers.scan import MISSING, NUMBER_COLUMNS, RECORD, Scan
from opscope.tables.nesting import Array, match_ends
from opscope.units import counted

Rows = dict[str, Array]  # columns named as the fields of `RECORD`

_SPAN = ("label", "thread", "start", "args", "number0")
# For each group of events, its phases and the columns worth their memory.
_GROUPS = {
    "whole": (b"X", (*_SPAN, "dur")),
    "halves": (b"BE", (*_SPAN, "phase")),
    "async": (b"beSF()", (*_SPAN, "dur", "phase")),
    "instants": (b"iInR", ("label", "thread", "start", "args", "scope", *NUMBER_COLUMNS)),
    "counters": (b"C", ("label", "thread", "start", "number0")),
}
_GROUP_OF_PHASE = np.full(256, -1, np.int8)
for _number, (_phases, _) in enumerate(_GROUPS.values()):
    _GROUP_OF_PHASE[list(_phases)] = _number


class Events:
    """`label`, `thread` and `args` columns are indexes into the lists of the `scan`."""

    def __init__(self, scan: Scan, wanted: Mapping[str, int]) -> None:
        self.scan = scan
        groups, metadata = _collect(scan, wanted)
        self.labels, self.threads, self.header = scan.labels, scan.threads, scan.header
        self.categories = {category for category, _ in self.labels}
        self.instants, self.counters = groups["instants"], groups["counters"]
        self.async_halves = groups["async"]
        halves = groups.pop("halves")
        self.spans = joined(groups.pop("whole"), self._paired(halves, halves["thread"]))
        self.process_names: dict[str, str] = {}
        self.process_labels: dict[str, str] = {}
        self.thread_names: dict[tuple[str, str], str] = {}
        for label, thread, args in metadata:
            self._read_metadata(self.labels[label][1], self.threads[thread], self.args(args))

    def args(self, number: int) -> dict[str, Any]:
        return text.members(text.value(self.scan.args[number]))

    def labelled(self, test: Callable[[str | None, str], object]) -> Array:
        """For each label, whether `test(category, name)` holds. Index it with a `label` column."""
        return np.array([bool(test(category, name)) for category, name in self.labels])

    def main_pid(self) -> int | None:
        """The process that the first span belongs to."""
        threads = self.spans["thread"]
        return text.whole_number(self.threads[threads[0]][0]) if len(threads) else None

    def take_async_spans(self) -> Rows:
        """Async begins and ends as spans, paired by label and id."""
        halves = self.async_halves
        self.async_halves = selected(halves, slice(0))
        id_numbers = np.unique(halves["dur"], return_inverse=True)[1]
        keys = id_numbers * len(self.labels) + halves["label"]
        return self._paired(halves, np.unique(keys, return_inverse=True)[1])

    def _paired(self, halves: Rows, group: Array) -> Rows:
        is_begin = np.isin(halves["phase"], list(b"BbS("))
        begins, ends = match_ends(group, halves["start"], is_begin)
        if unclosed := int(is_begin.sum()) - len(begins):
            self.scan.warn(f"left out {counted(unclosed, 'span')} that began and never ended")
        if stray := int((~is_begin).sum()) - len(ends):
            self.scan.warn(f"left out {counted(stray, 'span')} that ended without a beginning")
        dur = halves["start"][ends] - halves["start"][begins]
        return {"dur": dur, **{column: halves.pop(column)[begins] for column in _SPAN}}

    def _read_metadata(self, kind: str, thread: tuple[str, str], args: dict[str, Any]) -> None:
        if kind == "process_name" and "name" in args:
            self.process_names[thread[0]] = str(args["name"]).strip()
        elif kind == "process_labels" and "labels" in args:
            self.process_labels[thread[0]] = str(args["labels"]).strip()
        elif kind == "thread_name" and "name" in args:
            self.thread_names[thread] = str(args["name"]).strip()


def selected(rows: Rows, which: Array | slice) -> Rows:
    return {column: values[which] for column, values in rows.items()}


def remove(rows: Rows, which: Array) -> None:
    """Drop rows in place, one column at a time, to spare memory."""
    keep = ~which
    count = int(keep.sum())
    for column, values in rows.items():
        rows[column] = values[:count] if is_constant(values) or count == len(keep) else values[keep]


def is_constant(column: Array) -> bool:
    """Whether it is one value repeated, which takes no memory until it is indexed."""
    return column.strides == (0,)


def joined(first: Rows, second: Rows) -> Rows:
    """Both sets of rows. It uses them up, one column at a time, to spare memory."""
    if not len(first["start"]) or not len(second["start"]):
        return first if len(first["start"]) else second
    return {column: np.concatenate([first.pop(column), second.pop(column)]) for column in list(first)}


def _collect(scan: Scan, wanted: Mapping[str, int]) -> tuple[dict[str, Rows], list[tuple[int, int, int]]]:
    buffers = {group: {name: _Buffer(name) for name in columns} for group, (_, columns) in _GROUPS.items()}
    metadata: dict[tuple[int, int, int], None] = {}
    for records in scan.records(wanted):
        group_numbers = _GROUP_OF_PHASE[records["phase"]]
        for number, columns in enumerate(buffers.values()):
            if len(rows := np.flatnonzero(group_numbers == number)):
                for name, buffer in columns.items():
                    buffer.append(records[name][rows])
        described = records[["label", "thread", "args"]][group_numbers < 0]
        metadata.update(dict.fromkeys(described.tolist()))
    groups = {
        group: {name: buffer.array() for name, buffer in columns.items()}
        for group, columns in buffers.items()
    }
    return groups, list(metadata)


class _Buffer:
    """A column that grows in place, and takes no memory while it has nothing to say."""

    def __init__(self, column: str) -> None:
        self._dtype = RECORD[column]
        self._nothing = np.array(MISSING if column in NUMBER_COLUMNS else 0, self._dtype)
        self._count = 0
        self._bytes = bytearray()

    def append(self, values: Array) -> None:
        if not self._bytes and (values == self._nothing).all():
            self._count += len(values)
            return
        if not self._bytes:
            self._bytes = bytearray(self._nothing.tobytes()) * self._count
        self._bytes += values.data

    def array(self) -> Array:
        if self._bytes:
            return np.frombuffer(self._bytes, self._dtype)
        return np.broadcast_to(self._nothing, self._count)
