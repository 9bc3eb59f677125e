"""A loader's worker holds up the batch that it has sent, by keeping the GIL while it makes the next."""

import pytest
from recorded import record

import opscope

pytest.importorskip("torch")

# Each tensor of a batch is handed over by a thread of the worker, which needs the GIL several times for it.
LOADER = """
    import time
    import torch

    def decode(seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    def collate(_):
        decode({seconds})
        return [torch.ones(8, 64) for _ in range({tensors})]

    torch.set_num_threads(1)
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for parts in torch.utils.data.DataLoader(range(30), num_workers=1, collate_fn=collate):
        model(torch.cat(parts)).sum().backward()
        optimizer.step()
"""


def explained(folder, **program):
    folder.mkdir()
    return opscope.load(record(folder, LOADER.format(**program)).capture).explain()


def test_the_handover_of_a_busy_worker_is_laid_on_its_work(tmp_path):
    slow = explained(tmp_path / "slow", seconds=0.08, tensors=5)
    fixed = explained(tmp_path / "fixed", seconds=0, tensors=5)
    (finding,) = slow.findings
    assert (finding["kind"], finding["where"]["function"]) == ("input-bound", "decode")
    assert finding["gain"] == pytest.approx(1 - fixed["step_us"] / slow["step_us"], abs=0.15)


def test_the_handover_of_an_idle_worker_is_the_loaders_own(tmp_path):
    finding = explained(tmp_path / "idle", seconds=0, tensors=40).findings[0]
    assert finding["kind"] == "input-bound" and finding["where"]["function"] != "decode"
    assert "workers are mostly idle" in finding["evidence"]
