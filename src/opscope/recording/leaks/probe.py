"""Finds the variables that keep tensors alive from step to step, for the memory-growth finding.

It has to happen while the program runs: its locals are gone at exit, and it may be killed.
"""

import types
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from opscope import _native
from opscope.formats.capture import Feature
from opscope.recording.leaks import holder_facts, references
from opscope.recording.leaks.outside import OutsideTensors
from opscope.recording.leaks.references import Reached
from opscope.recording.leaks.searches import Allowance
from opscope.recording.leaks.suspects import Live, Suspects, bytes_of, storage_of
from opscope.recording.probes.checkups import CheckupProbe
from opscope.recording.writer import notes

_LEAST_BYTES = 48 * 1024  # that have outlived two steps, before a search is worth its time
_FIRST_SEARCH = 6  # steps
_ENLARGEMENTS = 3
_MOST_HOLDERS = 4
_WITNESSES = 8
_SMALLEST_BLOCK = 512  # bytes of CUDA's allocator; a scalar in one is no view
# One check falls in the last fifth of any run, so a leak that begins before that has its search.
_STEPS_PER_GAP, _STEPS_PER_GAP_WHILE_GROWING = 4, 12
_AGES_PER_GAP = 16


class HolderProbe(CheckupProbe):
    subject = "what holds growing memory"
    needs = Feature.MEMORY

    def _forget(self) -> None:
        self._moments: deque[int] = deque(maxlen=256)  # a step or more apart; they tell one age from the next
        self._explained_until = 0  # older tensors are start-up, or have had their search
        self._explained_frames: set[int] = set()  # whose growth has had one
        self._searched_at = 0  # steps
        self._allowance = Allowance()
        self._bytes = 0  # of the tensors that were unexplained at the last check
        self.steps_per_gap = _STEPS_PER_GAP
        self._sizes: dict[int, tuple[int, int]] = {}  # by frame: the latest size, and how often it has risen
        self._outside = OutsideTensors()

    def check(self) -> None:
        now = _native.now()
        if self.steps == 1:  # recording has begun or resumed
            self._forget()
            self._explained_until = now
        else:
            # A search explains what had grown, so the bytes fall after it even if growth goes on.
            before, previous = self._bytes, self.steps - 2 * self.gap
            # This search runs even if another has delayed the step, since it may be the run's last check.
            if self._allowance.has_time:
                with self._allowance.spending():
                    self._look(now)
            self._outside.check(now, self.steps)
            is_growing = (
                self._bytes > before or self._outside.is_rising or self._searched_at > max(previous, 0)
            )
            self.steps_per_gap = _STEPS_PER_GAP_WHILE_GROWING if is_growing else _STEPS_PER_GAP
        self._moments.append(_native.now())  # read again, so that a search's time is left out

    def _look(self, now: int) -> None:
        # With a long gap cut into ages, a leak that began within it is found at once.
        last, ages = self._moments[-1], min(self.gap // 2, _AGES_PER_GAP)
        self._moments.extend(last + (now - last) * age // ages for age in range(1, ages))
        self._bytes, large = _native.live_tensors(self._explained_until, _LEAST_BYTES)
        enlarging = self._enlarging([tensor for tensor in large if tensor[1] >= last])
        if self._bytes >= _LEAST_BYTES and self.steps >= _FIRST_SEARCH and len(self._moments) > 1:
            suspects = Suspects(
                range(self._explained_until, self._moments[-2]), enlarging, list(self._moments)
            )
            self._consider(suspects)

    def _enlarging(self, new: list[Live]) -> list[Live]:
        """New tensors from a line whose tensor was larger at each of the last checks, as with `cat`."""
        largest: dict[int, Live] = {}
        for tensor in new:
            if tensor[2] > largest.setdefault(tensor[3], tensor)[2]:
                largest[tensor[3]] = tensor
        before, self._sizes = self._sizes, {}
        for frame, (_, _, size, _) in largest.items():
            last, rises = before.get(frame, (size, 0))
            self._sizes[frame] = size, rises + 1 if size > last else 0
        return [tensor for frame, tensor in largest.items() if self._sizes[frame][1] >= _ENLARGEMENTS]

    def _consider(self, suspects: Suspects) -> None:
        """Known growth is searched again when the steps have doubled. Growth from other lines is sooner."""
        is_due = self.steps >= 2 * self._searched_at
        if not is_due and 8 * self.steps < 9 * self._searched_at:
            return
        old = [tensor for tensor in _native.live_tensors(self._explained_until, 0)[1] if tensor in suspects]
        fresh = [tensor for tensor in old if is_due or tensor[3] not in self._explained_frames]
        if suspects.show_growth(fresh) and bytes_of(fresh) >= _LEAST_BYTES:
            self._explained_until, self._searched_at = self._moments[-2], self.steps
            self._explained_frames.update(tensor[3] for tensor in old)
            if holders := _find_holders(suspects):
                notes.note("holders", time_ns=_native.now(), holders=holders)


@dataclass
class _Held:
    """What one variable keeps alive."""

    tensors: list[tuple[Reached, set[Live]]] = field(default_factory=list)  # each with the suspects it adds
    suspects: set[Live] = field(default_factory=set)
    reached: list[Reached] = field(default_factory=list)  # all its tensors, of any age
    nodes: set[object] = field(default_factory=set)
    graph_bytes: int = 0


def _find_holders(suspects: Suspects) -> list[dict[str, object]]:
    frames = references.running_frames()
    by_variable: defaultdict[int, _Held] = defaultdict(_Held)
    for reached in references.walk(references.variables(frames), torch.Tensor):
        held = by_variable[id(reached.variable)]
        held.reached.append(reached)
        direct = set(suspects.behind(reached.value)) - held.suspects
        saved = set(suspects.saved_for(reached.value, held.nodes)) - held.suspects - direct
        held.suspects |= direct | saved
        held.graph_bytes += bytes_of(saved)
        if direct or saved:
            held.tensors.append((reached, direct | saved))
    ranked = sorted(by_variable.values(), key=lambda held: -bytes_of(held.suspects))
    return [_describe(held, suspects, frames) for held in ranked[:_MOST_HOLDERS] if held.tensors]


def _describe(held: _Held, suspects: Suspects, frames: Sequence[types.FrameType]) -> dict[str, object]:
    def size(some: list[set[Live]]) -> int:
        return sum(map(bytes_of, some))

    def grows(some: list[set[Live]], part: Reached) -> bool:
        """A step may end in the middle of the loop's body, so that a single item has tensors of two ages."""
        return suspects.show_growth(chain.from_iterable(some), 3 if references.is_item(part) else 2)

    path = holder_facts.common_path(held.tensors, size, grows)
    # Some from every line, largest first: what one line makes says nothing of what another does.
    by_frame: defaultdict[int, list[int]] = defaultdict(list)
    for _, born, _, frame in sorted(held.suspects, key=lambda tensor: (-tensor[2], tensor[0])):
        by_frame[frame].append(born)
    return {
        **holder_facts.describe(path, frames),
        "bytes": bytes_of(held.suspects),
        "graph_bytes": held.graph_bytes,
        "through_views": 2 * _bytes_in_use(held) < bytes_of(held.suspects) - held.graph_bytes,
        "all_bytes": _bytes_under(path, held.reached) if references.limit_of(path) else 0,
        "born_ns": [born for births in list(by_frame.values())[:_WITNESSES] for born in births[:_WITNESSES]],
    }


def _bytes_in_use(held: _Held) -> float:
    """Of the suspects that the variable's own tensors keep. A view keeps the whole, and uses a part."""
    tensors: list[tuple[Any, float]] = [(own.value, own.stands_for) for own in held.reached]
    return sum(
        float(max(own.nbytes, _SMALLEST_BLOCK) * count)
        for own, count in tensors
        if storage_of(own) in held.suspects
    )


def _bytes_under(path: list[Reached], tensors: list[Reached]) -> int:
    store = path[-1]
    alike = {
        live: reached.stands_for / store.stands_for
        for reached in tensors
        if any(owner is store for owner in reached.owners)
        for tensor in _with_gradient(reached.value)
        if (live := storage_of(tensor))
    }
    return round(sum(live[2] * count for live, count in alike.items()))


def _with_gradient(tensor: Any) -> list[object]:
    """PyTorch holds a parameter's gradient where a walk through Python's objects does not see it."""
    return [tensor, tensor.grad] if type(tensor) is torch.nn.Parameter and tensor.is_leaf else [tensor]
