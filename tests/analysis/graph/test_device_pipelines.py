"""A pipeline whose messages are NCCL's kernels, which spin until their other half has begun."""

import itertools

import pytest
from handmade import Recording, store_of

from opscope.analysis.verdict.explain import explain
from opscope.analysis.views import stats
from opscope.formats.kinds import Phase, SpanKind

WORK_US = (1000, 7000, 1000)
STEP_US = 2 * sum(WORK_US) + 40


def pipeline():
    """One micro-batch goes through three stages and back."""
    runs = [Recording(f"rank {rank}", rank=rank) for rank in range(3)]
    streams, links = [run.thread("stream 7", "cuda:0") for run in runs], itertools.count(1)

    def launch(rank, operator, kernel, kind, start, end):
        run, link = runs[rank], next(links)
        run.span(
            operator, start - 3, start, SpanKind.OPERATOR if kind == SpanKind.KERNEL else SpanKind.COLLECTIVE
        )
        run.span("cudaLaunchKernel", start - 2, start - 1, SpanKind.API, link=link, depth=1)
        run.span(kernel, start, end, kind, "kernel", track=streams[rank], link=link)

    for step in range(8):
        now = 100 + step * STEP_US
        free = [now] * 3
        for run in runs:
            run.phase(Phase.STEP, now - 5, now - 5 + STEP_US, number=step)
        for rank, following in itertools.pairwise([0, 1, 2, 2, 1, 0, 0]):
            launch(rank, "aten::mm", "gemm", SpanKind.KERNEL, now, now := now + WORK_US[rank])
            if following != rank:
                halves = (
                    (rank, f"send {rank}->{following}", now),
                    (following, f"recv {following}<-{rank}", free[following]),
                )
                now += 10
                for own, name, since in halves:
                    launch(
                        own, f"nccl:{name}", "ncclDevKernel_SendRecv", SpanKind.COLLECTIVE_KERNEL, since, now
                    )
                free[rank] = now
    return store_of(*runs)


def test_sends_are_matched_with_their_receives_and_the_waits_are_the_bubble():
    store = pipeline()
    bubbles = [row.bubble_share for row in stats(store, "rank").rows]
    assert bubbles == pytest.approx([16 / 18, 3 / 18, 8 / 18], abs=0.02)
    finding = explain(store).findings[0]
    assert finding.kind == "pipeline-bubble"
    assert finding.where.rank == 1
