"""What every benchmark shares. A benchmark is a module `bench_*.py` here with `measure(scale)`, which yields
`Measure`s. `scale` is 1 for the published figures, and smaller for a quick check that the benchmark runs."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass
class Measure:
    title: str
    value: float  # a ratio to the peer, unless `unit` says otherwise
    evidence: str  # the absolute figures behind it
    at_most: float | None = None
    at_least: float | None = None
    unit: str = "×"

    @property
    def met(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        too_low = self.at_least is not None and self.value < self.at_least
        return not (too_high or too_low)


def interleaved(cases: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each case's median over `rounds`. Taking turns exposes every case to the same drift of the machine."""
    results: dict[str, list[float]] = {name: [] for name in cases}
    for turn in range(rounds):
        for name in list(cases)[:: -1 if turn % 2 else 1]:
            results[name].append(cases[name]())
    return {name: statistics.median(values) for name, values in results.items()}
