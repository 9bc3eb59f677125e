import sys

import pytest
import torch
from recorded import record, rows
from torch import nn

import opscope
from opscope.formats.kinds import Role
from opscope.reading.tables.schema import STILL_ALIVE

MB = 1_000_000


def test_each_allocation_has_its_size_operator_and_line(tmp_path):
    older = torch.empty(3 * MB, dtype=torch.uint8)
    with opscope.profile(tmp_path):
        line = sys._getframe().f_lineno + 1
        kept = torch.empty(MB, dtype=torch.uint8)
        torch.empty(2 * MB, dtype=torch.uint8)
        del older
    del kept
    store = opscope.load(tmp_path).store
    found = [
        (size, alive, store.dimensions.names[name].name, store.dimensions.frames[frame].line)
        for size, alive, name, frame in store.rows(
            f"SELECT bytes, freed = {STILL_ALIVE}, name, frame FROM allocations"
        )
    ]
    assert sorted(found) == [(MB, True, "aten::empty", line), (2 * MB, False, "aten::empty", line + 1)]


def test_parameters_and_optimizer_state_from_before_the_recording_count_until_freed(tmp_path):
    model = nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step():
        model(torch.ones(100)).sum().backward()
        optimizer.step()

    step()
    with opscope.profile(tmp_path):
        step()
        optimizer.state.clear()
    query = f"SELECT role, bytes, freed = {STILL_ALIVE} FROM allocations WHERE earlier ORDER BY role"
    assert opscope.load(tmp_path).store.rows(query) == [
        (Role.PARAMETER, 40_000, True),
        (Role.OPTIMIZER_STATE, 40_000, False),
    ]


def holds_a_tensor(kept):
    kept.append(torch.ones(MB))


def test_traced_functions_are_charged_for_tensors(tmp_path):
    kept = []
    with opscope.profile(tmp_path, python=True):
        holds_a_tensor(kept)
        holds_a_tensor(kept)
        kept.pop()
    row = rows(tmp_path, "function")["holds_a_tensor"]
    assert [round(row[f"{column}_bytes"] / MB) for column in ("allocated", "held", "peak")] == [8, 4, 8]


def test_a_killed_process_shows_what_was_alive_even_after_keep_let_its_start_go(tmp_path):
    source = """
        import os, torch
        first = torch.empty(7_000_001, dtype=torch.uint8)
        for _ in range(100_000):
            torch.empty(8, dtype=torch.uint8)
        many = [torch.empty(1001, dtype=torch.uint8) for _ in range(5000)]
        os.kill(os.getpid(), 9)
    """
    store = opscope.load(record(tmp_path, source, "--keep", "1MB", check=False).capture).store
    query = (
        f"SELECT bytes, count(*) FROM allocations WHERE freed = {STILL_ALIVE} GROUP BY bytes ORDER BY bytes"
    )
    assert store.row_counts["dropped"]
    assert store.rows(query) == [(1001, 5000), (7_000_001, 1)]


def test_sharded_parameters_and_their_optimizer_state(tmp_path):
    pytest.importorskip("torch", "2.6", reason="fully_shard came with torch 2.6")
    source = """
        import torch, opscope
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        model = fully_shard(torch.nn.Linear(512, 512, bias=False), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.ones(4, 512)).sum().backward()
            optimizer.step()
    """
    at_peak = opscope.load(record(tmp_path, source).capture).stats("memory")
    held = {row["name"]: row["bytes"] for row in at_peak if row["by"] == "role"}
    shard = 256 * 512 * 4
    assert (held["parameters"], held["optimizer state"]) == (shard, 2 * shard + 4)


def test_a_child_forked_in_a_light_step_counts_only_its_own_tensors(tmp_path):
    done = record(
        tmp_path,
        """
        import os, torch
        from opscope import _native

        _native.set_detail(False)
        inherited = [torch.empty(100, dtype=torch.uint8) for _ in range(50)]
        if not os.fork():
            del inherited
            own = torch.empty(700, dtype=torch.uint8)
            print(_native.tensor_bytes(), _native.tensor_count(), flush=True)
            raise SystemExit
        os.wait()
        print(_native.tensor_bytes(), _native.tensor_count())
        """,
    )
    assert done.stdout.split() == ["700", "1", "5000", "50"]
    assert opscope.load(done.capture).store.rows("SELECT bytes FROM allocations WHERE bytes = 700") == [
        (700,)
    ]


def test_threads_that_make_and_free_each_others_small_tensors_keep_the_sum_exact(tmp_path):
    done = record(
        tmp_path,
        """
        import threading, torch
        from opscope import _native

        def churn():
            for number in range(100_000):
                shared[number % 50] = one + one

        _native.set_detail(False)
        one, shared = torch.ones(100, dtype=torch.uint8), [None] * 50
        threads = [threading.Thread(target=churn) for _ in range(2)]
        [thread.start() for thread in threads], churn(), [thread.join() for thread in threads]
        print(_native.tensor_bytes())
        """,
    )
    assert int(done.stdout) == 51 * 100
