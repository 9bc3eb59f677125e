"""Memory that PyTorch's allocator never shows is counted too."""

import re

import pytest
from recorded import record

import opscope

pytestmark = pytest.mark.long

MIB = 1 << 20


def test_the_pages_that_forks_share_count_once(tmp_path):
    done = record(
        tmp_path,
        """
        import os, time
        shared = bytearray(b"x") * (200 << 20)
        for _ in range(2):
            if not os.fork():
                own = bytearray(b"y") * (100 << 20)
                time.sleep(3)
                os._exit(0)
        os.wait(), os.wait()
        """,
    )
    assert 400 * MIB < opscope.load(done.capture).stats("memory")["resident_peak_bytes"] < 470 * MIB


def test_a_peak_before_the_first_reading_counts(tmp_path):
    done = record(tmp_path, 'len(bytearray(b"x") * (40 << 20))')
    assert opscope.load(done.capture).stats("memory")["resident_peak_bytes"] > 50 * MIB


def test_a_peak_between_two_readings_counts(tmp_path):
    done = record(tmp_path, 'len(bytearray(b"x") * (150 << 20))')
    assert 150 * MIB < opscope.load(done.capture).stats("memory")["resident_peak_bytes"] < 200 * MIB


def test_numpy_batches_and_tensors_from_before_a_window_are_in_the_peak(tmp_path):
    pytest.importorskip("torch")
    done = record(
        tmp_path,
        """
        import numpy, torch
        model, kept = torch.nn.Linear(1024, 1), torch.ones(16, 1 << 18)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for _ in range(12):
            model(torch.from_numpy(numpy.ones((2048, 1024), "float32"))).sum().backward()
            optimizer.step()
        """,
        "--steps",
        "4:10",
    )
    table = opscope.load(done.capture).stats("memory")
    assert table["devices"][0]["peak_bytes"] == pytest.approx(24 * MIB, rel=0.01) and not table.warnings


def test_only_the_gradients_of_weights_are_gradients(tmp_path):
    torch = pytest.importorskip("torch")
    with opscope.profile(tmp_path / "run") as recording:
        model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
        model(torch.ones(4096, 4)).sum().backward()
    roles = {row["name"]: row["bytes"] for row in recording.stats("memory") if row["by"] == "role"}
    assert roles["backward temporaries"] > MIB and roles["gradients"] <= roles["parameters"]


def test_workers_that_copy_a_list_of_objects(tmp_path):
    pytest.importorskip("torch")
    done = record(
        tmp_path,
        """
        import time, torch
        class Texts(torch.utils.data.Dataset):
            items = [str(number) * 60 for number in range(500_000)]
            def __len__(self):
                return 100
            def __getitem__(self, index):
                time.sleep(0.06)
                return torch.tensor([float(sum(map(len, self.items[5000 * index : 5000 * index + 5000])))])
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for batch in torch.utils.data.DataLoader(Texts(), num_workers=1):
            model(batch).sum().backward()
            optimizer.step()
        """,
    )
    (finding,) = (
        own for own in opscope.load(done.capture).explain().findings if own["kind"] == "memory-growth"
    )
    assert 100 * MIB < finding["copied_bytes"] < 260 * MIB and "NumPy" in finding["advice"]


def test_a_bounded_store_is_judged_by_the_bytes_that_it_will_reach(tmp_path):
    pytest.importorskip("torch")
    done = record(
        tmp_path,
        """
        import collections, torch
        model, recent = torch.nn.Linear(8, 8), collections.deque(maxlen=8192)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for _ in range(80):
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            recent.append(torch.ones(1 << 18))
        """,
    )
    (finding,) = (
        own for own in opscope.load(done.capture).explain().findings if own["kind"] == "memory-growth"
    )
    assert "room for 8,192 items, which is 8.00 GiB" in finding["evidence"]


def test_a_cache_that_keeps_models_keeps_their_gradients_too(tmp_path):
    pytest.importorskip("torch")
    done = record(
        tmp_path,
        """
        import functools, torch
        class Model(torch.nn.Linear):
            @functools.lru_cache(maxsize=2048)
            def grid(self):
                return torch.ones(512)
        for _ in range(16):
            model = Model(512, 512, bias=False)
            optimizer = torch.optim.SGD(model.parameters(), 0)
            for _ in range(6):
                model(model.grid()).sum().backward()
                optimizer.step()
        """,
    )
    (finding,) = (
        own for own in opscope.load(done.capture).explain().findings if own["kind"] == "memory-growth"
    )
    size = re.search(r"room for 2,048 items, which is ([\d.]+) GiB", finding["evidence"])[1]
    assert finding["where"]["holder"] == "Model.grid" and float(size) == pytest.approx(4, rel=0.15)
