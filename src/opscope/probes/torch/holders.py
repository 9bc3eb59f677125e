"""Finds the variables that keep tensors alive from step to step, for the memory-growth finding.

It has to happen while the program runs: its locals are gone at exit, and it may be killed.
"""

import bisect
import gc
import time
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from opscope import _native
from opscope.capture.format import Feature
from opscope.probes.checkups import CheckupProbe
from opscope.probes.python import references
from opscope.probes.python.keeping_lines import Line, codes_in, keeping_lines
from opscope.probes.python.references import Reached
from opscope.recorder import notes

_LEAST_BYTES = 48 * 1024  # that have outlived two steps, before a search is worth its time
_MOST_OBJECTS = 30_000  # in one search
_MOST_NODES = 20_000  # of autograd graphs, in one search
_MOST_NODES_OF_A_VARIABLE = 4_000
_MOST_SUSPECTS = 50_000
_REST = 200  # after a check that took long, this many times as long passes before the next
_MOST_HOLDERS = 4
_WITNESSES = 8


class HolderProbe(CheckupProbe):
    subject = "what holds growing memory"

    def started(self) -> None:
        super().started()
        self._checked: deque[int] = deque(maxlen=64)  # the moments of the latest checks
        self._explained_until = 0  # older tensors are start-up, or have had their search
        self._next_search = 6  # steps
        self._resting_until = 0.0

    def check(self) -> None:
        if not _native.features() & Feature.MEMORY:
            return
        now, began = _native.now(), time.monotonic()
        self._explained_until = self._explained_until or now
        if self.steps >= self._next_search and len(self._checked) > 1 and began >= self._resting_until:
            old = _native.live_tensors(self._explained_until, self._checked[-2])
            suspects = _Suspects(old, list(self._checked))
            self._resting_until = began + _REST * max(time.monotonic() - began - 0.005, 0)
            # What one step left behind is lazy start-up. Growth has tensors of several ages.
            everything = range(len(suspects.tensors))
            if suspects.differ_in_age(everything) and sum(size for _, _, size, _ in old) >= _LEAST_BYTES:
                self._explained_until, self._next_search = self._checked[-2], 2 * self.steps
                _search(suspects)
        self._checked.append(now)


class _Suspects:
    """Old tensors, to be found by any address inside them."""

    def __init__(self, tensors: list[tuple[int, int, int, int]], checked: list[int]) -> None:
        self.tensors = sorted(tensors[:_MOST_SUSPECTS])
        self._checked = checked
        self._addresses = [address for address, *_ in self.tensors]
        self._saved_names: dict[type, list[str]] = {}
        self._nodes_left = _MOST_NODES

    def size(self, some: Iterable[int]) -> int:
        return sum(self.tensors[at][2] for at in some)

    def differ_in_age(self, some: Iterable[int]) -> bool:
        return len({bisect.bisect(self._checked, self.tensors[at][1]) for at in some}) > 1

    def behind(self, tensor: Any) -> Iterator[int]:
        """The suspect that has this tensor's data, if any."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return
        try:
            # `data_ptr` would copy a tensor that shares its data until it is written to.
            address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)(tensor)
        except RuntimeError:
            return  # it has no plain storage
        at = bisect.bisect(self._addresses, address) - 1
        if at >= 0 and address < self._addresses[at] + self.tensors[at][2]:
            yield at

    def saved_for(self, tensor: Any, visited: set[object]) -> Iterator[int]:
        """The suspects that the tensor's autograd graph has saved for backward."""
        if type(tensor) is not torch.Tensor or not tensor.requires_grad:
            return
        # Asking a view for its node may make a new one.
        waiting = deque([(tensor._base if tensor._is_view() else tensor).grad_fn])
        while waiting and self._nodes_left and len(visited) < _MOST_NODES_OF_A_VARIABLE:
            node = waiting.popleft()
            if node is None or node in visited:
                continue
            visited.add(node)
            self._nodes_left -= 1
            try:
                waiting.extend(following for following, _ in node.next_functions)
                for saved in self._saved_by(node):
                    yield from self.behind(saved)
            except RuntimeError:
                continue  # backward has freed it

    def _saved_by(self, node: object) -> Iterator[object]:
        """`_saved_*` would run the program's unpack hooks, and repeat a checkpointed forward pass."""
        kind = type(node)
        if kind not in self._saved_names:
            self._saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
        for name in self._saved_names[kind]:
            raw = getattr(node, name)
            yield from (getattr(one, "data", None) for one in (raw if type(raw) is tuple else [raw]))


@dataclass
class _Held:
    """What one variable keeps alive."""

    tensors: list[tuple[Reached, set[int]]] = field(default_factory=list)  # each with the suspects it adds
    suspects: set[int] = field(default_factory=set)
    nodes: set[object] = field(default_factory=set)
    graph_bytes: int = 0


def _search(suspects: _Suspects) -> None:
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


def _find_holders(suspects: _Suspects) -> list[dict[str, object]]:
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


def _describe(held: _Held, suspects: _Suspects, frames: Sequence[types.FrameType]) -> dict[str, object]:
    path = _common_path(held, suspects)
    text, name = references.spell(path)
    variable = path[0].variable
    largest = sorted((suspects.tensors[at] for at in held.suspects), key=lambda tensor: -tensor[2])
    owners = [type(reached.value) for reached in path]
    lines = _lines(name, path, frames)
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
        "born_ns": [born for _, born, _, _ in largest[:_WITNESSES]],
    }


def _is_indexed_dataset(kind: type) -> bool:
    bases = vars(type)["__mro__"].__get__(kind)
    return any(base is Dataset for base in bases) and not any(base is IterableDataset for base in bases)


def _common_path(held: _Held, suspects: _Suspects) -> list[Reached]:
    """To the deepest object that has tensors of several ages, which is the one that collects them."""
    paths = [(reached.path(), own) for reached, own in held.tensors]
    depth = 1
    while True:
        branches: defaultdict[int, set[int]] = defaultdict(set)
        for path, own in paths:
            if len(path) > depth:
                branches[id(path[depth])] |= own
        heaviest = max(branches, key=lambda branch: suspects.size(branches[branch]), default=None)
        if heaviest is None or not suspects.differ_in_age(branches[heaviest]):
            return paths[0][0][:depth]
        paths = [(path, own) for path, own in paths if len(path) > depth and id(path[depth]) == heaviest]
        depth += 1


def _lines(name: str, path: list[Reached], frames: Sequence[types.FrameType]) -> list[Line]:
    """The nearest code that adds to the holder: its owners', its variable's, what runs, and its module's."""
    variable = path[0].variable
    for values in (
        [reached.value for reached in path[::-1]],
        [variable.code],
        chain((frame.f_code for frame in frames), list(variable.namespace.values())),
    ):
        if found := keeping_lines(name, codes_in(values)):
            return found[:_WITNESSES]
    return []
