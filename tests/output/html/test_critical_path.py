"""The timeline's critical path, and where a hang leads."""

import pytest
from handmade import Recording, store_of
from pages import blocks_of, cells, data_of, job
from recorded import record
from support import SHARED, needs_shared

import opscope
from opscope.analysis.timeline.critical_path import critical_path
from opscope.formats.kinds import Phase, SampleState, SpanKind
from opscope.output.html.report_page import report_page
from opscope.reading.sources import load_store

expect = pytest.importorskip("playwright.sync_api").expect

FED = """
import opscope, queue, threading, time
ready = queue.Queue(1)
def fetch():
    for _ in range(30):
        ready.put(time.sleep(0.02))
threading.Thread(target=fetch, name="fetcher").start()
for _ in range(30):
    ready.get()
    time.sleep(0.002)
    opscope.step()
"""
RED_PIXELS = """canvas => {
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const {data} = copy.getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((_, at) => at % 4 == 0 && `${data.slice(at, at + 3)}` == "200,55,45").length;
}"""


def shares(store):
    path, known = critical_path(store), store.dimensions
    whole = sum(own.total for own in path.values())
    return {
        (known.processes[known.tracks[track].process].rank, known.tracks[track].label): own.total / whole
        for track, own in path.items()
    }


def test_it_stays_in_the_thread_that_is_the_limit_and_can_be_hidden(show, tmp_path):
    store = opscope.load(record(tmp_path, FED).capture).store
    assert shares(store)[None, "fetcher"] > 0.9
    page = show(store, "Timeline")
    expect(page.get_by_text("The red line is the critical path")).to_contain_text(
        "% in fetcher of program.py"
    )
    assert page.locator("canvas").evaluate(RED_PIXELS) > 500
    page.get_by_role("button", name="Critical path").click()
    expect(page.get_by_role("button", name="Critical path")).to_have_attribute("aria-pressed", "false")
    assert page.locator("canvas").evaluate(RED_PIXELS) == 0


def test_it_crosses_to_the_rank_that_the_others_wait_for():
    runs = [Recording(f"rank {rank}", rank=rank) for rank in range(3)]
    for run, work in zip(runs, (2000, 8000, 3000), strict=True):
        for at in range(0, 60_000, 10_000):
            run.phase(Phase.STEP, at, at + 10_000, number=at // 10_000)
            run.span("aten::mm", at, at + work)
            run.span("gloo:all_reduce", at + work, at + 9000, SpanKind.COLLECTIVE)
    found = shares(store_of(*runs))
    assert sum(share for (rank, _), share in found.items() if rank == 1) > 0.9


def test_on_devices_it_has_the_kernels_and_the_late_ranks_host():
    found = shares(job(2, on_device=True))
    assert found[0, "stream 7"] == pytest.approx(0.3, abs=0.01)
    assert sum(share for (rank, _), share in found.items() if rank == 1) == pytest.approx(0.6, abs=0.01)


def test_one_thread_has_none(report):
    assert [own["path"] for own in blocks_of(data_of(report.read_text())["Timeline"], "timeline")] == [[]]


def test_a_hang_opens_on_the_rank_at_fault_with_its_function_selected(show):
    runs = [
        Recording(
            f"rank {rank}",
            rank=rank,
            complete=False,
            info={"ended": False, "running": False, "state": "recording"},
        )
        for rank in range(3)
    ]
    for run, stack in zip(runs, ("main:3 reduce:9", "main:3 reduce:9", "main:3 download:7"), strict=True):
        for step in range(3):
            run.phase(Phase.STEP, step * 1000, step * 1000 + 1000, number=step)
            run.phase(Phase.FORWARD, step * 1000, step * 1000 + 500, "Net", step)
        run.sample(stack, 3000, 9_000_000, SampleState.WAITING)
        if "reduce" in stack:
            run.span("gloo:all_reduce", 3000, 9_003_000, SpanKind.COLLECTIVE)
    page = show(store_of(*runs))
    page.get_by_role("button", name="Show in Timeline").click()
    expect(page.locator(".selection")).to_contain_text("download")
    expect(page.locator(".lanes").get_by_role("button").first).to_contain_text("rank 2")
    page.get_by_role("tab", name="Ranks").click()
    rows = cells(page, "Where the ranks stand")
    assert {name: row["In the hang"] for name, row in rows.items()} == {
        "rank 2": "At fault",
        "ranks 0-1": "Waits",
    }


@needs_shared
def test_a_flight_recorders_hang_leads_to_where_each_rank_stands(show):
    page = show(load_store([SHARED / "traces/gpu/flight-recorder/lock_gil_1st"]))
    page.get_by_role("button", name="Show in Ranks").click()
    rows = cells(page, "Where the ranks stand")
    assert (next(iter(rows)), rows["ranks 9, 14"]["In the hang"]) == ("ranks 9, 14", "At fault")
    assert rows["rank 0"]["Waits in"] == "send of group 39"


@needs_shared
def test_each_kernel_of_a_replayed_graph_leads_to_the_timeline():
    store = load_store(sorted((SHARED / "traces/gpu/llm").glob("sglang-decode*")))
    tables = blocks_of(data_of(report_page(store, []))["Ranks"], "table")
    (kernels,) = [own for own in tables if own["search"] == "kernels"]
    assert all(kernels["calls"]) and kernels["columns"][4]["title"] == "Max"
