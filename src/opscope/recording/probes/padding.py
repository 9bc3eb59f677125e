"""Counts the real tokens in each row of a model's input, in its first calls and then ever more rarely."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope import _native
from opscope.formats.capture import Feature
from opscope.recording.probes.base import Probe, Wanted
from opscope.recording.probes.guard import guarded
from opscope.recording.writer import notes

_CALLS_PER_GAP = 16  # the gap between two looks is this fraction of the calls so far
_MOST_SLOTS, _MOST_ROWS = 1 << 22, 512
_MOST_PENDING = 8

# Gives the values of an input, or None while they are still on their way from a device.
Values = Callable[[], NDArray[Any] | None]


class PaddingProbe(Probe):
    latest: "PaddingProbe | None" = None

    def __init__(self) -> None:
        super().__init__()
        PaddingProbe.latest = self
        self._is_on = False
        self._calls = self._offers_left = 0
        self._pending: list[tuple[dict[str, int], list[Values], set[tuple[int, ...]]]] = []
        self._random = random.Random()  # its own, so that the program's random numbers stay as they were
        self.undo.callback(_native.show_inputs_after, 0, None)

    def configure(self, wanted: Wanted) -> None:
        was_on, self._is_on = self._is_on, bool(wanted.features & Feature.STEPS)
        if self._is_on != was_on:
            self.started()

    def started(self) -> None:
        self._calls = self._offers_left = 0
        self._pending.clear()
        _native.show_inputs_after(1, self._look if self._is_on else None)

    def after_fork_in_child(self) -> None:
        self.started()

    def offer(self, inputs: Callable[[], tuple[Any, ...]]) -> None:
        """For a framework whose calls the native code does not read. `inputs` is asked when a look is due."""
        self._offers_left -= 1
        if self._is_on and self._offers_left <= 0:
            self._look(inputs())

    @guarded("the padding of a model's input")
    def _look(self, arrays: tuple[Any, ...]) -> None:
        # Irregular, so that looks cannot fall in step with a cycle of batches.
        gap = self._random.randint(1, max(self._calls // _CALLS_PER_GAP, 1))
        self._calls, self._offers_left = self._calls + gap, gap
        _native.show_inputs_after(gap, self._look)
        # Copies from a device are read at a later look, on a thread of the program's: asking about them
        # from our own could break a CUDA graph that the program is capturing.
        values = [found for array in arrays if (found := _values_of(array))]
        if values and len(self._pending) < _MOST_PENDING:
            features = {tuple(array.shape[:2]) for array in arrays if "float" in str(array.dtype)}
            self._pending.append(({"time_ns": _native.now(), "calls": gap}, values, features))
        while self._pending:
            facts, values, features = self._pending[0]
            arrived = [array for own in values if (array := own()) is not None]
            if len(arrived) < len(values):
                return
            del self._pending[:1]
            if (padding := find_padding(arrived, features)) is not None:
                rows, width = padding.shape
                lengths = (width - padding.sum(1))[:: -(-rows // _MOST_ROWS)].tolist()
                notes.note_again("padding", **facts, rows=rows, width=width, lengths=lengths)


def _values_of(array: Any) -> Values | None:
    kind = str(array.dtype).removeprefix("torch.")
    if array.ndim != 2 or not kind.startswith(("int", "bool")):
        return None
    if not 0 < array.shape[0] * array.shape[1] <= _MOST_SLOTS:
        return None
    if isinstance(array, np.ndarray):
        return array.copy().view
    if hasattr(array, "is_ready"):  # JAX's, which must not be waited for
        is_here = array.is_fully_addressable and not array.is_deleted() and array.is_ready()
        return np.array(array).view if is_here else None
    from opscope.recording.probes.torch.values import values_of

    return values_of(array)


def find_padding(arrays: Sequence[NDArray[Any]], features: set[tuple[int, ...]]) -> NDArray[np.bool_] | None:
    """Which slots are padding, by values alone. `features` has the first two axes of the float inputs.

    Padding is a run of one token at either end of the rows. A mask that agrees says where it begins.
    """
    masks: list[NDArray[np.bool_]] = [own != 0 for own in arrays if own.min() >= 0 and own.max() <= 1]
    tokens = next((own for own in arrays if own.min() >= 0 and own.max() > 1 and own.shape[1] > 1), None)
    if tokens is None:
        fitting = (~mask if mask[0, 0] else mask for mask in masks if mask.shape in features)
        return next(filter(_is_at_one_end, fitting), None)
    marked = [
        off
        for mask in masks
        if mask.shape == tokens.shape
        for off in (~mask, mask)
        if off.any() and _is_at_one_end(off) and np.ptp(tokens[off]) == 0 and off.sum(1).max() > 1
    ]
    if marked:
        return max(marked, key=np.count_nonzero)
    runs = []
    for direction in (1, -1):
        rows = tokens[:, ::direction]
        ends, counts = np.unique(rows[:, 0], return_counts=True)
        for token in ends[counts == counts.max()][:4]:
            run = np.logical_and.accumulate(rows == token, 1)
            # Every text may begin or end with one special token, and made-up input may be all one token.
            runs += [run[:, ::direction]] if run[:, 1].any() and not run.all() else []
    return max(runs, key=np.count_nonzero, default=np.zeros(tokens.shape, np.bool_))


def _is_at_one_end(off: NDArray[np.bool_]) -> bool:
    change = np.diff(off.astype(np.int8))
    return bool(not off.all() and ((change >= 0).all() or (change <= 0).all()))
