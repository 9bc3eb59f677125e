"""Finds the variables that keep tensors alive from step to step, for the memory-growth finding.

It has to happen while the program runs: its locals are gone at exit, and it may be killed.
"""

import gc
import time
import types
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch.utils.data import Dataset, IterableDataset

from opscope import _native
from opscope.capture.format import Feature
from opscope.probes.checkups import CheckupProbe
from opscope.probes.python import references
from opscope.probes.python.keeping_lines import Line, codes_in, keeping_lines
from opscope.probes.python.references import Reached
from opscope.probes.torch.suspects import Live, Suspects
from opscope.recorder import notes

_LEAST_BYTES = 48 * 1024  # that have outlived two steps, before a search is worth its time
_MOST_OBJECTS = 30_000  # in one search
_SWELLINGS = 3
_BRIEF = 0.02  # seconds; for each that a check takes beyond these, _REST pass before the next
_REST = 100
_MOST_HOLDERS = 4
_WITNESSES = 8
_STEPS_PER_GAP, _STEPS_PER_GAP_WHILE_GROWING = 3, 12


class HolderProbe(CheckupProbe):
    subject = "what holds growing memory"
    needs = Feature.MEMORY

    def started(self) -> None:
        super().started()
        self._checked: deque[int] = deque(maxlen=64)  # the moments of the latest checks
        self._explained_until = 0  # older tensors are start-up, or have had their search
        self._next_search = 6  # steps
        self._resting_until = 0.0
        self._bytes = 0  # of the tensors that were unexplained at the last check
        self.steps_per_gap = _STEPS_PER_GAP
        self._sizes: dict[int, tuple[int, int]] = {}  # by frame: the latest size, and how often it has risen

    def check(self) -> None:
        now, began, spent = _native.now(), time.monotonic(), time.thread_time()
        self._explained_until = self._explained_until or now
        if self._checked and began >= self._resting_until:
            live = _native.live_tensors(self._explained_until)
            before, self._bytes = self._bytes, sum(tensor[2] for tensor in live)
            self.steps_per_gap = _STEPS_PER_GAP_WHILE_GROWING if self._bytes > before else _STEPS_PER_GAP
            swelling = self._swelling([tensor for tensor in live if tensor[1] >= self._checked[-1]])
            if self._bytes >= _LEAST_BYTES and self.steps >= self._next_search and len(self._checked) > 1:
                old = [tensor for tensor in live if tensor[1] < self._checked[-2]]
                self._consider(Suspects(old, swelling, list(self._checked)))
            self._resting_until = began + _REST * max(time.thread_time() - spent - _BRIEF, 0)
        self._checked.append(now)

    def _swelling(self, new: list[Live]) -> list[Live]:
        """New tensors from a line whose tensor was larger at each of the last checks, as with `cat`."""
        largest: dict[int, Live] = {}
        for tensor in new:
            if tensor[2] >= _LEAST_BYTES and tensor[2] > largest.setdefault(tensor[3], tensor)[2]:
                largest[tensor[3]] = tensor
        before, self._sizes = self._sizes, {}
        for frame, (_, _, size, _) in largest.items():
            last, rises = before.get(frame, (size, 0))
            self._sizes[frame] = size, rises + 1 if size > last else 0
        return [tensor for frame, tensor in largest.items() if self._sizes[frame][1] >= _SWELLINGS]

    def _consider(self, suspects: Suspects) -> None:
        everything = range(len(suspects.tensors))
        if suspects.show_growth(everything) and suspects.size(everything) >= _LEAST_BYTES:
            self._explained_until, self._next_search = self._checked[-2], 2 * self.steps
            _search(suspects)


@dataclass
class _Held:
    """What one variable keeps alive."""

    tensors: list[tuple[Reached, set[int]]] = field(default_factory=list)  # each with the suspects it adds
    suspects: set[int] = field(default_factory=set)
    nodes: set[object] = field(default_factory=set)
    graph_bytes: int = 0


def _search(suspects: Suspects) -> None:
    # Our many small objects must not set off a collection, which the program would be blamed for.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch._C.DisableTorchFunction():
            holders = _find_holders(suspects)
    finally:
        if collecting:
            gc.enable()
    if holders:
        notes.note("holders", time_ns=_native.now(), holders=holders)


def _find_holders(suspects: Suspects) -> list[dict[str, object]]:
    frames = references.running_frames()
    by_variable: defaultdict[int, _Held] = defaultdict(_Held)
    for reached in references.walk(references.variables(frames), torch.Tensor, _MOST_OBJECTS):
        held = by_variable[id(reached.variable)]
        direct = set(suspects.behind(reached.value)) - held.suspects
        saved = set(suspects.saved_for(reached.value, held.nodes)) - held.suspects - direct
        held.suspects |= direct | saved
        held.graph_bytes += suspects.size(saved)
        if direct or saved:
            held.tensors.append((reached, direct | saved))
    ranked = sorted(by_variable.values(), key=lambda held: -suspects.size(held.suspects))
    return [_describe(held, suspects, frames) for held in ranked[:_MOST_HOLDERS] if held.tensors]


def _describe(held: _Held, suspects: Suspects, frames: Sequence[types.FrameType]) -> dict[str, object]:
    path = _common_path(held, suspects)
    text, name = references.spell(path)
    variable = path[0].variable
    largest = sorted((suspects.tensors[at] for at in held.suspects), key=lambda tensor: -tensor[2])
    owners = [type(reached.value) for reached in path]
    lines, is_trimmed = _lines(name, path, frames)
    if variable.name == "self" and variable.code and not references.is_users(variable.code.co_filename):
        text = f"self.{name}"  # as the user's own class calls it, and not the trainer that led there
    return {
        "name": text,
        "function": variable.code and getattr(variable.code, "co_qualname", variable.code.co_name),
        "lines": lines,
        "bytes": suspects.size(held.suspects),
        "graph_bytes": held.graph_bytes,
        "is_tensor": issubclass(owners[-1], torch.Tensor),
        "limit": references.limit_of(path),
        "is_dataset_cache": issubclass(owners[-1], dict) and any(map(_is_indexed_dataset, owners)),
        "is_trimmed": is_trimmed,
        "born_ns": [born for _, born, _, _ in largest[:_WITNESSES]],
    }


def _is_indexed_dataset(kind: type) -> bool:
    bases = vars(type)["__mro__"].__get__(kind)
    return any(base is Dataset for base in bases) and not any(base is IterableDataset for base in bases)


def _common_path(held: _Held, suspects: Suspects) -> list[Reached]:
    """To the deepest object whose tensors show growth, which is the one that collects them."""
    paths = [(reached.path(), own) for reached, own in held.tensors]
    depth = 1
    while True:
        branches: defaultdict[int, set[int]] = defaultdict(set)
        for path, own in paths:
            if len(path) > depth:
                branches[id(path[depth])] |= own
        heaviest = max(branches, key=lambda branch: suspects.size(branches[branch]), default=None)
        if heaviest is None or not suspects.show_growth(branches[heaviest]):
            return paths[0][0][:depth]
        paths = [(path, own) for path, own in paths if len(path) > depth and id(path[depth]) == heaviest]
        depth += 1


def _lines(name: str, path: list[Reached], frames: Sequence[types.FrameType]) -> tuple[list[Line], bool]:
    """The nearest code that adds to the holder: its owners', its variable's, what runs, and its module's."""
    variable = path[0].variable
    for values in (
        [reached.value for reached in path[::-1]],
        [variable.code],
        chain((frame.f_code for frame in frames), list(variable.namespace.values())),
    ):
        lines, is_trimmed = keeping_lines(name, codes_in(values))
        if lines:
            return lines[:_WITNESSES], is_trimmed
    return [], False
