"""Real jobs on gloo, whose work is sleeps."""

import textwrap

import pytest
from recorded import record

import opscope

pytest.importorskip("torch")

JOB = """
import multiprocessing, os, time
import opscope, torch, torch.distributed as dist

def join(rank, size, step):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), world_size=size, rank=rank)
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3]) if size == 4]
    for _ in range(14):
        step(rank, pairs)
        opscope.step()
    dist.barrier()

def launch(size, step):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=join, args=(n, size, step)) for n in range(size)]
    [process.start() for process in ranks], [process.join() for process in ranks]
"""


def load(tmp_path, program):
    source = JOB + textwrap.dedent(program)
    return opscope.load(record(tmp_path, source, env={"GLOO_SOCKET_IFNAME": "lo"}).capture)


def test_subgroups_that_keep_in_step_are_told_apart(tmp_path):
    program = """
        def step(rank, pairs):
            time.sleep((0.01, 0.01, 0.08, 0.1)[rank])
            dist.all_reduce(torch.ones(1), group=pairs[rank // 2])
            time.sleep((0.03, 0.03, 0.01, 0.01)[rank])
            dist.all_reduce(torch.ones(1))
        launch(4, step)
    """
    trace = load(tmp_path, program)
    # As one group, the first pair would be held up by the second twice in a step, and so be on the path.
    gains = [trace.explain(own).what_if["gain"] for own in ("rank:0=9", "rank:3=9", ["rank:2=9", "rank:3=9"])]
    assert gains == pytest.approx([0, 0.18, 0.62], abs=0.1)


def test_a_pipeline_has_its_bubbles_its_limit_and_its_gains(tmp_path):
    program = """
        def step(rank, _):
            for backward, after, before in ((False, rank + 1, rank - 1), (True, rank - 1, rank + 1)):
                for _ in range(2):
                    if 0 <= before < 3:
                        dist.recv(torch.ones(1), before)
                    time.sleep((0.01, 0.07, 0.01)[rank])
                    if 0 <= after < 3:
                        dist.send(torch.ones(1), after)
        launch(3, step)
    """
    trace = load(tmp_path, program)
    # Each way takes 10 + 2 * 70 + 10 ms. Equal stages would take 4 * 30.
    bubbles = [row["bubble_share"] for row in trace.stats("rank")]
    assert bubbles == pytest.approx([0.875, 0.125, 0.875], abs=0.08)
    (finding,) = trace.explain().findings
    assert (finding["kind"], finding["where"]["rank"]) == ("pipeline-bubble", 1)
    assert (finding["balanced_gain"], finding["micro_batch_gain"]) == pytest.approx((0.25, 0.06), abs=0.06)
    assert "Bubble" in repr(trace.stats("rank"))


def test_a_wait_in_the_collective_that_ends_a_step_is_part_of_the_bubble(tmp_path):
    program = """
        def step(rank, _):
            for after, before in ((rank + 1, rank - 1), (rank - 1, rank + 1)):
                if 0 <= before < 3:
                    dist.recv(torch.ones(1), before)
                time.sleep(0.03)
                if 0 <= after < 3:
                    dist.send(torch.ones(1), after)
            dist.all_reduce(torch.ones(1))
        launch(3, step)
    """
    trace = load(tmp_path, program)
    assert [row["bubble_share"] for row in trace.stats("rank")] == pytest.approx([2 / 3] * 3, abs=0.08)
    assert {own["kind"] for own in trace.explain().findings} == {"blocked", "pipeline-bubble"}  # it sleeps


@pytest.mark.parametrize("size", [2, 4])
def test_a_ring_has_a_straggler_and_no_bubble(tmp_path, size):
    program = f"""
        def step(rank, _):
            for _ in range(3):
                time.sleep(0.05 if rank == 1 else 0.01)
                halves = (dist.isend, (rank + 1) % {size}), (dist.irecv, (rank - 1) % {size})
                batch = [dist.P2POp(call, torch.ones(1), peer) for call, peer in halves]
                [work.wait() for work in dist.batch_isend_irecv(batch)]
        launch({size}, step)
    """
    trace = load(tmp_path, program)
    assert {row["bubble_share"] for row in trace.stats("rank")} == {None}
    finding = trace.explain().findings[0]
    assert (finding["kind"], finding["where"]["rank"]) == ("straggler", 1)
    assert finding["gain"] == pytest.approx(0.8, abs=0.1)


def test_a_delay_that_is_passed_on_between_subgroups_is_followed_to_its_straggler(tmp_path):
    program = """
        def step(rank, pairs):
            if len(pairs) == 2:
                pairs += [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
            time.sleep(0.1 if rank == 0 else 0.02)
            dist.all_reduce(torch.ones(1), group=pairs[rank // 2])
            time.sleep(0.005 * (rank != 3))
            dist.all_reduce(torch.ones(1), group=pairs[2 + rank % 2])
        launch(4, step)
    """
    (finding,) = load(tmp_path, program).explain().findings
    assert (finding["kind"], finding["where"]["rank"]) == ("straggler", 0)
    assert finding["gain"] == pytest.approx(0.76, abs=0.1)


@pytest.mark.parametrize(("own_line", "kinds"), [(False, ["straggler"]), (True, ["straggler", "blocked"])])
def test_a_stragglers_line_is_not_named_again_for_the_other_ranks(own_line, kinds, tmp_path):
    program = f"""
        def rest(seconds):
            time.sleep(seconds)
        def step(rank, pairs):
            rest(0.04 * {own_line})
            time.sleep(0.07 * (rank == 0) + 0.04 * (not {own_line}))
            dist.all_reduce(torch.ones(1))
        launch(2, step)
    """
    assert [finding["kind"] for finding in load(tmp_path, program).explain().findings] == kinds


def test_work_beside_a_pending_message_is_no_wait_for_a_rank(tmp_path):
    program = """
        def step(rank, _):
            pending = dist.isend(torch.ones(1), 1) if rank == 0 else dist.irecv(torch.ones(1), 0)
            time.sleep(0.05)
            pending.wait()
            dist.all_reduce(torch.ones(1))
        launch(2, step)
    """
    (finding,) = load(tmp_path, program).explain().findings
    assert finding["kind"] == "blocked"
    assert finding["share"] > 0.8


def test_a_rank_that_works_until_an_asynchronous_collective_is_over_waits_for_nobody(tmp_path):
    program = """
        def step(rank, _):
            time.sleep(0.08 * rank)
            work = dist.all_reduce(torch.ones(1), async_op=True)
            time.sleep(0.12 - 0.08 * rank)
            work.wait()
        launch(2, step)
    """
    verdict = load(tmp_path, program).explain()
    assert {own["kind"] for own in verdict.findings} == {"blocked"}  # it sleeps
    assert sum(row["share"] for row in verdict.budget if row["cause"] == "blocked") > 0.85


def test_a_parameter_server_between_two_workers_is_no_pipeline(tmp_path):
    program = """
        def update():
            time.sleep(0.1)
        def step(rank, _):
            if rank:
                time.sleep(0.04)
                dist.send(torch.ones(1), 0), dist.recv(torch.ones(1), 0)
            else:
                [dist.recv(torch.ones(1), worker) for worker in (1, 2)]
                update()
                [dist.send(torch.ones(1), worker) for worker in (1, 2)]
        launch(3, step)
    """
    trace = load(tmp_path, program)
    assert {row["bubble_share"] for row in trace.stats("rank")} == {None}
    finding = trace.explain().findings[0]
    assert (finding["kind"], finding["where"]["rank"]) == ("straggler", 0)
    assert finding["where"]["function"] == "update"
    assert finding["gain"] == pytest.approx(0.7, abs=0.1)
