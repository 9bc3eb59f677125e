"""Compiled and exported runs in the default mode, against the same runs under torch.profiler."""

from collections.abc import Callable, Iterator

import torch
from harness import Measure
from torch import nn
from torch_work import Work, added_seconds, training, with_opscope, with_torch_profiler


def _model() -> nn.Module:
    """Small on purpose: the less work a kernel does, the more a profiler's cost shows."""
    blocks = [module for _ in range(3) for module in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(*blocks, nn.Linear(64, 10))


def _inference(run: Callable[[torch.Tensor], object], inputs: torch.Tensor) -> Work:
    def work(calls: int) -> None:
        with torch.no_grad():
            for _ in range(calls):
                run(inputs)

    return work


def measure(scale: float) -> Iterator[Measure]:
    inputs, served = torch.randn(16, 64), _model()
    workloads = {
        "Compiled model, training": training(torch.compile(_model()), inputs, 10),
        "Compiled function, inference": _inference(torch.compile(lambda x: served(x)), inputs),
        "Exported model, inference": _inference(torch.export.export(_model(), (inputs,)).module(), inputs),
    }
    with with_opscope():  # graphs built while recording have all their layers, which costs the most
        for work in workloads.values():
            work(2)
    steps, watchers = 100, {"ours": with_opscope, "torch": with_torch_profiler}
    for title, work in workloads.items():
        plain, added = added_seconds(work, steps, watchers, max(int(30 * scale), 1), warm_up=25)
        ours, theirs, alone = ((plain + extra) / steps * 1e6 for extra in (added["ours"], added["torch"], 0))
        evidence = f"{ours:.0f} µs a step against {theirs:.0f} µs, and {alone:.0f} µs unprofiled"
        yield Measure(f"{title}: run time, against torch.profiler", ours / theirs, evidence, at_most=1.15)
