"""What the machine did during each step, from the measurements that were taken apart from the program."""

import functools
import operator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.run.gauges import read_gauge
from opscope.analysis.run.groups import rows_by
from opscope.analysis.run.intervals import Times
from opscope.analysis.run.preemptions import find_preemptions
from opscope.analysis.run.steps import Steps
from opscope.formats.kinds import Gauge
from opscope.reading.tables.store import Store

Floats = NDArray[np.float64]
_GAUGES = (Gauge.REFERENCE_LOOP, Gauge.ON_CPU, Gauge.WAITING_FOR_CPU, Gauge.OTHER_THREADS, Gauge.IN_KERNEL)


class Machine(NamedTuple):
    """Nanoseconds, with an entry for each step. All are 0 for a source that measured nothing."""

    reference_loop: Floats
    on_cpu: Floats
    waiting_for_cpu: Floats
    other_threads: Floats  # the CPU time of the rest of the process
    in_kernel: Floats  # a part of `on_cpu`


def measure_machine(store: Store, steps: Steps) -> Machine:
    known = store.derived(_measured_so_far)
    if steps.process not in known:
        known[steps.process] = _measure(store, steps)
    return known[steps.process]


def without_interruptions(store: Store, steps: Steps) -> Machine:
    """The same for the steps' `dur`, which leaves out evaluation and checkpoints."""
    whole, placed, apart = measure_machine(store, steps), np.zeros(len(steps)), np.zeros(len(steps))
    if not steps.interrupted.any():
        return whole
    interruptions = functools.reduce(operator.or_, steps.interruptions.values())
    for its, rows in find_preemptions(store).by_thread(steps.track):
        placed[rows] = its.within(steps.start[rows], steps.end[rows])
        apart[rows] = its.per_window(interruptions, steps.start[rows], steps.end[rows])
    kept = (1 - (steps.interrupted - apart) / np.maximum(steps.end - steps.start - placed, 1)).clip(0, 1)
    return Machine(
        whole.reference_loop,
        whole.on_cpu * kept,
        (whole.waiting_for_cpu - placed) * kept + placed - apart,
        whole.other_threads * kept,
        whole.in_kernel * kept,
    )


def _measured_so_far(store: Store) -> dict[int, Machine]:
    return {}


def _measure(store: Store, steps: Steps) -> Machine:
    found = Machine(*np.zeros((len(Machine._fields), len(steps))))
    readings = [read_gauge(store, gauge, np.unique(steps.track)) for gauge in _GAUGES]
    origin, preemptions = steps.start[0], find_preemptions(store)
    preempted = steps.preempted + np.zeros(len(steps))
    steps_of = rows_by(steps.track)
    for track in np.unique(np.concatenate([own.track for own in readings])):
        rows = steps_of[track]
        loop, on_cpu, (moments, waited), others, in_kernel = (
            ((own.moment - origin)[own.track == track], own.value[own.track == track]) for own in readings
        )
        start, end = steps.start[rows] - origin, steps.end[rows] - origin
        found.reference_loop[rows] = np.interp(end, *loop) if len(loop[0]) else 0
        found.on_cpu[rows] = _evenly(*on_cpu, start, end)
        found.other_threads[rows] = _evenly(*others, start, end)
        found.in_kernel[rows] = _evenly(*in_kernel, start, end)
        if len(moments) > 1:
            its = preemptions.of([track])
            placed = its.within(moments[:-1] + origin, moments[1:] + origin)
            share = (np.diff(waited) - placed) / np.maximum(np.diff(moments) - placed, 1)
            preempted[rows] = its.within(steps.start[rows], steps.end[rows])
            dur = end - start - preempted[rows]
            found.waiting_for_cpu[rows] = _share_out(share, _stretch_of(moments, start, end), dur)
    # The readings include opscope's own delays, which ran and stood in line like the rest.
    kept = np.maximum(1 - steps.delay / np.maximum(found.on_cpu + found.waiting_for_cpu, 1), 0)
    waiting = found.waiting_for_cpu * kept + preempted
    return found._replace(on_cpu=found.on_cpu * kept, waiting_for_cpu=waiting)


def _evenly(moments: Times, totals: Times, start: Times, end: Times) -> Floats:
    if len(moments) < 2:
        return np.zeros(len(start))
    rates = np.diff(totals) / np.maximum(np.diff(moments), 1)
    return np.asarray(rates[_stretch_of(moments, start, end)] * (end - start))


def _stretch_of(moments: Times, start: Times, end: Times) -> NDArray[np.intp]:
    """For each step, the stretch between two readings that it lies in, or the nearest."""
    return np.clip(np.searchsorted(moments, (start + end) // 2) - 1, 0, len(moments) - 2)


def _share_out(share: Floats, stretch: NDArray[np.intp], dur: Floats) -> Floats:
    """Several short steps may lie between two readings. The wait goes first to those that took longer."""
    count = len(share)
    wait = share.clip(0, 1) * np.bincount(stretch, dur, count)
    quickest = np.full(count, np.inf)
    np.minimum.at(quickest, stretch, dur)
    excess = dur - quickest[stretch]
    all_excess = np.bincount(stretch, excess, count)
    explained = np.minimum(wait, all_excess)
    evenly = (wait - explained) / np.maximum(np.bincount(stretch, None, count), 1)
    return np.asarray(excess * (explained / np.maximum(all_excess, 1))[stretch] + evenly[stretch])
