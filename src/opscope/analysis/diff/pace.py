"""How much of a change in step time is the program's, and how much the machine's.

Two runs of one program differ by more than the steps within either do, so their spread alone cannot tell.
Operators that do the same work in both runs can: they are witnesses to the speed of the machine.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.diff.side import Events, Floats, Key, Series, Side
from opscope.analysis.diff.spread import STANDARD_ERRORS, blocks, deviation, weighted_median
from opscope.kinds import SpanKind

# Interruptions only ever add time, and hit few of a step's operators. So the sum of each one's quick runs
# says what a step costs far better than any quantile of whole steps.
QUIET_QUANTILE = 0.25
# Witnesses count if there are this many, with this share of the step, and none has most of their time.
LEAST_WITNESSES, LEAST_WITNESS_SHARE = 3, 0.25
# A machine is believed to drift between runs by this many times its spread within them, up to a limit.
DRIFT_PER_SPREAD, MOST_DRIFT = 15, 0.5
SAME_WORK = 0.02  # calls, and bytes allocated, may differ by this share


class Estimate(NamedTuple):
    """A change, as a share of A's step."""

    share: float
    noise: float

    def exceeds(self, limit: float) -> bool:
        return self.share > max(limit, self.noise)


@dataclass(frozen=True)
class Pace:
    typical: Estimate  # of the usual step, without the machine's part
    average: Estimate  # with the work that only some steps do
    machine: float  # how many times as long the same work took in B, as far as a machine explains it
    scatter: float  # how far single operators stray from that, as a share of their time


def measure_pace(a: Side, b: Side) -> Pace:
    before, after = _operators(a), _operators(b)
    keys = list(dict.fromkeys([*before.keys, *after.keys]))
    before, after = before.of(keys), after.of(keys)
    steps = a.step_times(a.slowest_rank), b.step_times(b.slowest_rank)
    witness = _witnesses(a, b, before, after, float(_quiet(steps[0])))
    seen = before.values[witness], after.values[witness]
    rests = steps[0] - before.values.sum(0), steps[1] - after.values.sum(0)
    if witness.any() and min(map(np.median, rests)) >= 0:
        parts = np.vstack([before.values, rests[0]]), np.vstack([after.values, rests[1]])
    else:  # also where operators run side by side, so that they are no parts of the step
        parts = steps[0][None], steps[1][None]
    limit = 1 + min(MOST_DRIFT, DRIFT_PER_SPREAD * max(map(_spread, seen))) if witness.any() else 1

    def machine(first: Floats, second: Floats) -> float:
        ratio = weighted_median(second / np.maximum(first, 1), first) if len(first) else 1
        return min(max(ratio, 1 / limit), limit)

    def typical(first: _Reading, second: _Reading) -> float:
        factor, whole = machine(first.witnesses, second.witnesses), max(first.parts.sum(), 1)
        # Where most operators got faster and nothing got slower, the rest has not regressed.
        grown = np.maximum(second.parts - first.parts, 0).sum() / whole / min(factor, 1)
        return float(min(second.parts.sum() / whole / factor - 1, grown))

    def average(first: _Reading, second: _Reading) -> float:
        # Means include interruptions, which have no limit.
        factor = max(1, second.witnesses.sum() / max(first.witnesses.sum(), 1))
        return float(second.parts.sum() / max(first.parts.sum(), 1) / factor - 1)

    quiet = [_Reading(_quiet(own), _quiet(same)) for own, same in zip(parts, seen, strict=True)]
    first, second = quiet[0].witnesses, quiet[1].witnesses
    strays = abs(second / first / weighted_median(second / first, first) - 1) if len(first) else None
    return Pace(
        typical=_by_blocks(typical, _quiet, parts, seen)._replace(share=typical(*quiet)),
        average=_by_blocks(average, lambda values: values.mean(-1), parts, seen),
        machine=machine(first, second),
        scatter=0 if strays is None else 1.4826 * weighted_median(strays, first),
    )


class _Reading(NamedTuple):
    """One figure a row, for a run or for a block of its steps."""

    parts: Floats
    witnesses: Floats


def _by_blocks(
    change: Callable[[_Reading, _Reading], float],
    summary: Callable[[Floats], Floats],
    parts: tuple[Floats, Floats],
    seen: tuple[Floats, Floats],
) -> Estimate:
    """The change from each block of A to each block of B."""
    before, after = (
        [_Reading(*map(summary, pair)) for pair in zip(blocks(own), blocks(same), strict=True)]
        for own, same in zip(parts, seen, strict=True)
    )
    changes = np.array([change(first, second) for first in before for second in after])
    error = deviation(changes) / np.sqrt(min(len(before), len(after)))
    return Estimate(float(np.median(changes)), float(STANDARD_ERRORS * error))


def _quiet(values: Floats) -> Floats:
    return np.asarray(np.quantile(values, QUIET_QUANTILE, axis=-1))


def _spread(values: Floats) -> float:
    middle = np.median(values, -1)
    return weighted_median(deviation(values) / middle, middle)


def _witnesses(a: Side, b: Side, before: Series, after: Series, step: float) -> NDArray[np.bool_]:
    weight = _quiet(before.values)
    chosen = _alike(before, after) & (weight > 0) & (_quiet(after.values) > 0)
    if not chosen.any() or not _runs_alike(a, b):
        return np.zeros(len(weight), np.bool_)
    # Bytes give away a larger batch or a wider layer, which the number of calls does not.
    if a.store.row_counts["allocations"] and b.store.row_counts["allocations"]:
        layers: list[Key] = [key[:1] for key in before.keys]
        chosen &= _alike(_allocated(a).of(layers), _allocated(b).of(layers), "values")
    total = weight[chosen].sum()
    enough = chosen.sum() >= LEAST_WITNESSES and total >= LEAST_WITNESS_SHARE * step
    return np.asarray(chosen & (enough and weight[chosen].max() < total / 2))


def _alike(before: Series, after: Series, measure: str = "counts") -> NDArray[np.bool_]:
    first, second = (getattr(series, measure).mean(-1) for series in (before, after))
    return np.asarray(abs(second - first) <= SAME_WORK * first)


def _runs_alike(a: Side, b: Side) -> bool:
    """A new framework may slow every operator for real, and on a GPU the host's operators only queue work."""
    versions = []
    for side in (a, b):
        if any(track.device for track in side.store.dimensions.tracks):
            return False
        process = side.store.dimensions.processes[side.ranks[side.slowest_rank][0].process]
        known = process.info.get("versions")
        versions.append({**known, "opscope": None} if isinstance(known, dict) else None)
    return versions[0] == versions[1]


def _operators(side: Side) -> Series:
    names = side.store.dimensions.names

    def key(code: int) -> Key | None:
        name = names[code & 0xFFFFFFFF] if code & 0xFFFFFFFF else None
        is_operator = name and name.kind in (SpanKind.OPERATOR, SpanKind.GRAPH_OPERATOR)
        return (_layer(side, code >> 32), name.name) if name and is_operator else None

    return side.per_step(
        side.slowest_rank, Events("spans", "(layer::BIGINT << 32) + name", key), helpers=False
    )


def _allocated(side: Side) -> Series:
    events = Events("allocations", "layer", lambda layer: (_layer(side, layer),), "bytes * (1 - earlier)")
    return side.per_step(side.slowest_rank, events, helpers=False)


def _layer(side: Side, number: int) -> str | None:
    return side.store.dimensions.layers[number].name if number else None
