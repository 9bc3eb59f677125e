"""Sorts steps into kinds, so that the steps which have detail can stand for the others of their kind.

Most detailed steps are a run's first ones. Counted alike, they would outvote all that happens later.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from opscope.analysis.run.intervals import Times, union
from opscope.analysis.run.machine_load import without_interruptions
from opscope.analysis.run.phases import read_phases
from opscope.analysis.run.selection import Selection, Weights, all_processes, one_of, with_helpers
from opscope.analysis.run.stages import stage_of_steps
from opscope.analysis.run.steps import PARTS_OF_RUN, Steps, detailed_selection, find_steps
from opscope.formats.kinds import Phase
from opscope.reading.tables.store import Store

_SAME_LENGTH = 1.25  # the lengths of one kind lie within this factor
_LIKE_LENGTH = 1.5  # a kind with no known step borrows those of another, if their lengths are this close
_NEIGHBOURS = 15  # a step's length is the median of so many around it, which takes out the noise,
_OWN_LENGTH = 2  # unless its own is this many times longer or shorter
_MOST_SLOWED = 2  # by detail, for a step of nothing but tiny operators
_SHAPES = 4  # the commonest inputs each make a kind, and the rest make one more

Chosen = NDArray[np.bool_]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Sample:
    """Some known steps of one process, and the steady steps that they stand for.

    Arrays have an entry for each of `steps`. The known steps of a group stand for all of that group.
    """

    steps: Steps
    known: Chosen
    group: Times  # -1 for warm-up, and for a step that is unknown because no known step is like it

    @cached_property
    def weight(self) -> NDArray[np.float64]:
        """How many steps of the run each one stands for: 0 unless it is known and steady."""
        index = self.group + 1
        each = np.bincount(index, self.steps.stands_for) / np.maximum(np.bincount(index, self.known), 1)
        return np.asarray(each[index] * self.known * (self.group >= 0))

    @property
    def is_whole(self) -> bool:
        """Each steady step stands for just itself."""
        return bool((self.weight[self.steps.steady] == 1).all())

    @cached_property
    def unknown(self) -> Chosen:
        return (self.group < 0) & self.steps.is_steady

    @property
    def unknown_share(self) -> float:
        """The share of the steady steps' time that no known step stands for."""
        time = self.steps.true_dur * self.steps.stands_for
        return float(time[self.unknown].sum() / max(time[self.steps.steady].sum(), 1))

    @property
    def weights(self) -> Weights:
        rows = np.flatnonzero(self.weight)
        return Weights(self.steps.start[rows], self.weight[rows])

    def stand_ins(self) -> Rows:
        """The steady steps in order, with a known step of its group in the place of each that is not known.

        Plain medians and means over these rows hold for the run. Unknown steps are left out.
        """
        rows = np.arange(len(self.group))
        for group in np.unique(self.group[~self.known & (self.group >= 0)]):
            own = self.group == group
            rows[own & ~self.known] = np.resize(np.flatnonzero(own & self.known), (own & ~self.known).sum())
        rows, reached = rows[self.group >= 0], np.cumsum(self.steps.stands_for[self.group >= 0])
        if not len(rows):
            return rows
        evenly = (np.arange(len(rows)) + 0.5) * reached[-1] / len(rows)
        return np.asarray(rows[np.searchsorted(reached, evenly)])

    def at_most(self, count: int, has_shapes: Chosen) -> "Sample":
        """Keeps about `count` known steps: the first of each group, and its first with shapes."""
        sizes = np.bincount(self.group[self.known & (self.group >= 0)])
        ordered = np.sort(sizes)
        even_shares = (count - np.cumsum(ordered) + ordered) // np.arange(len(sizes), 0, -1)
        most = max(int(even_shares.max()), 1)
        known = np.zeros_like(self.known)
        for group in np.flatnonzero(sizes):
            rows = np.flatnonzero(self.known & (self.group == group))
            shaped = rows[has_shapes[rows]][:1]
            known[np.append(shaped, np.setdiff1d(rows, shaped))[:most]] = True
        return replace(self, known=known)


def sample_of(store: Store, steps: Steps, known: Chosen | None = None, most: int | None = None) -> Sample:
    """Groups the steady steps. `known` defaults to the detailed ones, and `most` caps their number."""
    steady = steps.is_steady
    known = (steps.detailed if known is None else known) & steady
    is_whole = (known == steady).all() and (steps.stands_for == 1).all() and known.sum() <= (most or np.inf)
    group = np.where(known, 0, -1)
    if known.any() and not is_whole:
        group[steady] = _groups(store, steps, known[steady])
    sample = Sample(steps, known, group)
    return sample if most is None or known.sum() <= most else sample.at_most(most, _have_shapes(store, steps))


def _have_shapes(store: Store, steps: Steps) -> Chosen:
    (began,) = store.columns(
        f"SELECT start FROM spans WHERE detail > 0 AND {one_of('track', np.unique(steps.track))} ORDER BY 1"
    ).values()
    return steps_that_hold(steps, began)


def steps_that_hold(steps: Steps, moments: Times) -> Chosen:
    """Those in which one of the sorted moments lies."""
    return np.searchsorted(moments, steps.end) > np.searchsorted(moments, steps.start)


def detailed_sample(store: Store, steps: Steps) -> Sample:
    found = store.derived(_samples_so_far)
    if (key := (steps.process, steps.warm_up)) not in found:
        found[key] = sample_of(store, steps)
    return found[key]


def weighted_selection(store: Store, *steps: Steps) -> Selection:
    """The detailed steady steps, weighted so that their sums are estimates for all the steady steps."""
    samples = [detailed_sample(store, own) for own in steps]
    weights = {
        process: sample.weights
        for sample in samples
        if sample.known.any() and not sample.is_whole
        for process in with_helpers(store, sample.steps.process)
        if process == sample.steps.process or all(process != own.process for own in steps)
    }
    return replace(detailed_selection(store, *steps), weights=weights)


def balanced(store: Store, selection: Selection | None) -> Selection | None:
    """The same events, with the detailed steady steps weighted against each other. Together they count for as
    many steps as they are, so shares hold for the run and nothing is scaled up to its length."""
    return _balanced(store, selection) if selection else store.derived(_balanced_whole)


def _balanced_whole(store: Store) -> Selection | None:
    return _balanced(store, None)


def _balanced(store: Store, selection: Selection | None) -> Selection | None:
    whole, weights = selection or all_processes(store), {}
    for steps in find_steps(store):
        if steps.detailed.all() or store.dimensions.processes[steps.process].info.get("lost_detail"):
            continue
        weight = detailed_sample(store, steps).weight
        rows = np.flatnonzero((weight > 0) & whole.holds(steps.process, steps.end - 1))
        if len(rows) and np.ptp(weight[rows]) and (steps.start[rows][1:] >= steps.end[rows][:-1]).all():
            edges = np.append(-(2**62), np.column_stack([steps.start[rows], steps.end[rows]]))
            factors = np.column_stack([weight[rows] / weight[rows].mean(), np.ones(len(rows))])
            lasts = np.diff(edges, append=2**62) > 0
            weights[steps.process] = Weights(edges[lasts], np.append(1, factors)[lasts])
    return replace(whole, weights=weights, weighs_all_spans=False) if weights else selection


def _samples_so_far(store: Store) -> dict[tuple[int, int], Sample]:
    return {}


def _groups(store: Store, steps: Steps, known: Chosen) -> Times:
    """The group of each steady step. A kind with no known step joins the nearest similar one with any."""
    names = stage_of_steps(store, steps)[steps.steady]
    stage = (names == "prefill") + 2 * (names == "decode")
    dur = (steps.true_dur - steps.preempted)[steps.steady]
    length, is_rare = _log_lengths(dur, stage)
    band = np.round((length - np.median(length)) / np.log(_SAME_LENGTH)).astype(np.int64)
    shape, part = _shapes(store, steps)[steps.steady], steps.part_of_run[steps.steady]
    traits = np.array([stage, band - band.min(), shape, part])
    _, first, kind = np.unique(
        np.ravel_multi_index(tuple(traits), traits.max(1) + 1), return_index=True, return_inverse=True
    )
    lenders = np.unique(kind[known])
    # On a busy machine a step's own work lies between its length with and without the wait for a CPU. Beyond
    # the preemptions, that wait is only an estimate, since one reading may cover several steps.
    queued = without_interruptions(store, steps).waiting_for_cpu[steps.steady]
    at_most = np.maximum((steps.dur - steps.preempted)[steps.steady], 1)
    own, _ = _log_lengths(dur * np.maximum(steps.dur[steps.steady] - queued, 0) / at_most, stage)
    # What detail costs was measured on the usual steps. A rare one may have far more operators, or fewer.
    is_unsure = is_rare & steps.detailed[steps.steady] & (not steps.detailed.all())
    longest = np.where(is_unsure, np.log(at_most), length)
    shortest = np.minimum(own, longest - np.log(_MOST_SLOWED) * is_unsure)
    least, most = (np.bincount(kind, logs) / np.bincount(kind) for logs in (shortest, longest))
    apart = np.maximum(least[:, None] - most[lenders], least[lenders] - most[:, None]).clip(0)
    stage, _, shape, part = traits[:, first]
    distance = apart / np.log(_SAME_LENGTH) + (shape[:, None] != shape[lenders])
    distance += stage[:, None] != stage[lenders]
    distance += abs(part[:, None] - part[lenders]) / PARTS_OF_RUN
    distance[apart > np.log(_LIKE_LENGTH)] = np.inf
    distance[lenders, np.arange(len(lenders))] = -1
    return np.asarray(np.where(np.isfinite(distance.min(1)), distance.argmin(1), -1)[kind])


def _log_lengths(dur: Times | NDArray[np.float64], stage: Times) -> tuple[NDArray[np.float64], Chosen]:
    """Each step's, and whether it is far from those of its neighbours."""
    own = np.log(np.maximum(dur, 1))
    usual = np.zeros_like(own)
    for number in np.unique(stage):
        padded = np.pad(own[stage == number], _NEIGHBOURS // 2, "reflect")
        usual[stage == number] = np.median(sliding_window_view(padded, _NEIGHBOURS), 1)
    is_rare = abs(own - usual) > np.log(_OWN_LENGTH)
    return np.where(is_rare, own, usual), is_rare


def _shapes(store: Store, steps: Steps) -> Times:
    """A small number for the input of each step's last call of a model, outside evaluation."""
    phases = read_phases(store, steps.process)
    apart = steps.interruptions.get("evaluate", union())
    calls = np.flatnonzero((phases.phase == Phase.FORWARD) & ~apart.contains(phases.start))
    calls = calls[np.argsort(phases.end[calls], kind="stable")]
    last = np.append(0, phases.detail[calls])[np.searchsorted(phases.end[calls], steps.end, "right")]
    _, index, counts = np.unique(last, return_inverse=True, return_counts=True)
    return np.asarray(np.minimum(np.argsort(np.argsort(-counts, kind="stable")), _SHAPES)[index])
