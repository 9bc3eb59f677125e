"""What the default mode costs, and what is left of that while nothing is recorded."""

from collections.abc import Iterator

import torch
import torchvision
from harness import Measure
from torch_work import added_seconds, small_mlp, training, with_opscope, with_torch_profiler


def measure(scale: float) -> Iterator[Measure]:
    resnet = training(torchvision.models.resnet18(), torch.randn(16, 3, 224, 224), 1000)
    plain, added = added_seconds(resnet, 1, {"ours": with_opscope}, max(int(9 * scale), 1), warm_up=0)
    yield Measure(
        "Default mode, resnet18 training (batch 16, 224 px): slower by",
        100 * added["ours"] / plain,
        f"{added['ours'] * 1e3:.1f} ms on a step of {plain * 1e3:,.0f} ms",
        at_most=2,
        unit="%",
    )

    steps = 50
    watchers = {
        "ours": with_opscope,
        "torch": lambda: with_torch_profiler(profile_memory=True),
    }
    plain, added = added_seconds(small_mlp(), steps, watchers, max(int(80 * scale), 1), warm_up=25)
    us = {name: seconds / steps * 1e6 for name, seconds in {**added, "plain": plain}.items()}
    yield Measure(
        "Default mode, small MLP: time added, against torch.profiler with `profile_memory`",
        us["ours"] / us["torch"],
        f"{us['ours']:.0f} µs against {us['torch']:.0f} µs, on a step of {us['plain']:.0f} µs",
        at_most=0.75,
    )

    steps = 200  # long enough to take in the background thread's rounds
    idle = {
        "Outside a `--steps` window": lambda: with_opscope(steps="1000000:1000001"),
        "Paused": lambda: with_opscope(paused=True),
    }
    plain, added = added_seconds(small_mlp(), steps, idle, max(int(80 * scale), 1), warm_up=25)
    for title, seconds in added.items():
        evidence = f"{seconds / steps * 1e6:.1f} µs on a step of {plain / steps * 1e6:.0f} µs"
        yield Measure(f"{title}, small MLP: slower by", 100 * seconds / plain, evidence, at_most=1, unit="%")
