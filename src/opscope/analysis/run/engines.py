"""A framework's work on threads of its own, after the call that starts it has returned."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscope.analysis.run.intervals import Intervals, Times, union
from opscope.analysis.run.phases import read_phases
from opscope.analysis.run.selection import cover_of_spans, host_tracks, names_of_kind, one_of
from opscope.analysis.run.steps import Steps
from opscope.formats.kinds import Phase, SpanKind
from opscope.reading.tables.store import Store


@dataclass(frozen=True)
class Engine:
    store: Store
    steps: Steps

    @cached_property
    def busy(self) -> Intervals:
        """When graphs ran on other threads, as JAX's do. MXNet runs eager operators that way too."""
        kinds = [SpanKind.GRAPH_OPERATOR]
        if "mxnet" in self.store.dimensions.processes[self.steps.process].info.get("versions", {}):
            kinds.append(SpanKind.OPERATOR)
        return self._cover(self.steps.track, names_of_kind(self.store, *kinds))

    def is_waited_for(self, seen: Times) -> bool:
        """Whether a graph was under way at most of the moments, as it also is after `run_async`."""
        if not self._under_way:
            return False
        seen = seen[self._detailed.contains(seen)]  # light steps have no runs to show
        return bool(2 * self._under_way.contains(seen).sum() > len(seen) if len(seen) else self.busy)

    @cached_property
    def _under_way(self) -> Intervals:
        """From each call until its graph has run."""
        phases = read_phases(self.store, self.steps.process)
        graphs = [n for n, name in self.store.dimensions.names.items() if name.category == "graph"]
        runs = self._cover(phases.track, graphs) | self.busy
        if not len(called := phases.cover(phases.phase == Phase.FORWARD).start):
            return runs
        return union(called[(np.searchsorted(called, runs.start, "right") - 1).clip(min=0)], runs.end)

    @cached_property
    def _detailed(self) -> Intervals:
        return self.steps.cover(self.steps.detailed)

    def _cover(self, callers: Times, names: list[int]) -> Intervals:
        others = np.setdiff1d(host_tracks(self.store, self.steps.process), callers)
        return cover_of_spans(self.store, others.tolist(), one_of("name", names))
