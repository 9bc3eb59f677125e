"""The overview leads with the answers, and each view agrees with the verdict and the terminal."""

import re

import pytest
from handmade import Recording, store_of
from pages import MIB, blocks_of, cells, data_of, job, press, tour, training, training_store, transformer
from support import SHARED, needs_shared

from opscope.analysis.diff import Comparison, Side
from opscope.analysis.hardware.peaks import VARIABLE
from opscope.analysis.verdict.explain import explain
from opscope.analysis.views import VIEWS, stats
from opscope.formats.kinds import Phase, SpanKind
from opscope.output.html.diff_page import write_diff_page
from opscope.output.html.report_page import report_page
from opscope.output.terminal.table import Table
from opscope.reading.sources import load_store
from opscope.units import format_share

expect = pytest.importorskip("playwright.sync_api").expect

CRASH = {"note": "error", "type": "ValueError", "message": "bad batch", "stack": []}


def products():
    """Each steady step has a product at half of 1 TFLOP/s, and a thin one at a quarter of 100 GB/s."""
    run = Recording()
    model = run.layer("", type="Net")
    square, thin = run.layer("square", model), run.layer("thin", model, "Head")
    for step in range(4):
        at = step * 10_000
        run.phase(Phase.STEP, at, at + 10_000, number=step)
        for layer, rows, start, end in ((square, 1000, at, at + 4000), (thin, 1, at + 4000, at + 4160)):
            detail = {"dims": [[rows, 1000], [1000, 1000]], "types": ["float"] * 2}
            run.span("aten::mm", start, end, detail=detail, layer=layer)
            run.layer_call(layer, start, end)
    return store_of(run)


def test_how_the_run_ended_comes_before_the_budget_and_the_stages(show):
    run = training(info={"ended": True, "running": False, "state": "ended", "notes": [CRASH]})
    run.switch("on", -5000)
    page = show(store_of(run))
    first, budget, wall, stages, *_ = page.locator("main h2").all_inner_texts()
    assert (first, stages) == ("train.py raised ValueError in step 8.", "Stages")
    assert budget.startswith("Where the time went") and wall.startswith("The whole run")
    expect(page.locator(".finding .share").first).to_have_text("crash")
    assert list(cells(page, "Stages")) == ["start-up", "train"]
    page.get_by_role("button", name="Show in Timeline").click()
    expect(page.locator(".shown")).to_have_text("10.0 ms of 107 ms")


def test_the_budget_has_the_gain_of_each_cause_that_a_fix_removes(show):
    run = Recording()
    for step in range(8):
        at = step * 10_000
        run.phase(Phase.DATA, at, at + 6000)
        run.phase(Phase.FORWARD, at + 6000, at + 10_000, "Net", step)
        run.span("aten::mm", at + 6000, at + 10_000)
    store = store_of(run)
    (finding,) = explain(store).findings
    page = show(store)
    rows = cells(page, "Where the time went, in 7 steady steps of 10.0 ms on average")
    assert [rows["input"][key] for key in ("Share", "Per step")] == ["60.0%", "6.00 ms"]
    assert (rows["input"]["A fix saves"], rows["arithmetic"]["A fix saves"]) == (
        format_share(finding.gain),
        "–",
    )
    expect(page.locator(".finding .share")).to_have_text(
        f"{format_share(finding.gain)}at most, saved by a fix"
    )


def test_the_roofline_puts_each_shape_and_layer_under_its_limit(show, monkeypatch):
    monkeypatch.setenv(VARIABLE, "1e12,1e11")
    page = show(products())
    card = page.get_by_role("region", name="Roofline")
    expect(card).to_contain_text("1.00 TFLOP/s, 100 GB/s")
    card.get_by_role("application").press("ArrowRight")
    expect(page.locator(".tooltip")).to_contain_text(
        "Achieved500 GFLOP/sFLOPs a byte167BoundcomputeEfficiency50.0%"
    )
    card.get_by_role("button", name="By layer").click()
    rows = cells(page, "Roofline")
    assert {name: (row["Bound"], row["Efficiency"]) for name, row in rows.items()} == {
        "square": ("compute", "50.0%"),
        "thin": ("memory", "25.1%"),
    }
    square, thin = (point.bounding_box() for point in card.locator("circle").all())
    assert (
        square["x"] > thin["x"]
        and card.locator(".roof").first.bounding_box()["y"] < square["y"] + 13 < thin["y"]
    )
    card.locator("circle").last.tap()
    expect(page.locator(".tooltip b")).to_have_text("thin")


def test_without_limits_the_roofline_has_rates_and_says_how_to_state_them(show):
    card = show(products()).get_by_role("region", name="Roofline")
    expect(card).to_contain_text(VARIABLE)
    assert (card.locator("circle").count(), card.locator(".roof").count()) == (2, 0)


@needs_shared
def test_the_roofline_of_a_gpu_trace_has_its_published_limits():
    store = load_store([SHARED / "traces/gpu/efficiency/h100-vit.json.gz"])
    plots = list(blocks_of(data_of(report_page(store, []))["Overview"], "roofline"))
    assert len(plots) == 3 and plots[0]["roofs"][0]["bytes_per_s"] == 3.35e12
    assert all(0 < point["rate"] < 989e12 for plot in plots for point in plot["points"])


def test_lists_and_layers_cover_the_steps_that_the_verdict_does(show, report):
    page = show(report)
    for card in ("Slowest layers", "Slowest operators", "Hottest lines"):
        expect(page.get_by_role("region", name=card)).to_contain_text("steady steps, without warm-up")
    assert cells(page, "Slowest operators")["aten::mm"]["Self"] == "14.0 ms"
    glanced = cells(page, "Slowest layers")["encoder.fc"]
    page.get_by_role("button", name="Layers →").click()
    row = cells(page, "Layers")["encoder.fc"]
    of_a_step = format_share(6000 / explain(training_store()).step_us)
    assert (row["Self"], row["Per step"], row["Of a step"]) == (glanced["Self"], "6.00 ms", of_a_step)
    assert glanced["Of a step"] == of_a_step


def test_memory_has_no_line_where_recording_was_off(show):
    run = Recording()
    run.tensor(MIB, -900_000, 2_000_000, earlier=1)
    for start in (0, 30_000):
        run.switch("on", start)
        run.tensor(2 * MIB, start + 1000, start + 9000)
        run.switch("off", start + 10_000)
    page = show(store_of(run), "Memory")
    chart = page.get_by_role("application")
    chart.press("End")
    expect(page.locator(".tooltip")).to_contain_text("39.0 ms")
    press(page, *["Shift+ArrowLeft"] * 30)
    expect(page.locator(".tooltip")).to_contain_text("Live–")
    expect(page.locator("main")).to_contain_text("recording was off")


def test_memory_names_a_leak(show):
    run = Recording()
    for step in range(30):
        run.phase(Phase.STEP, step * 1000, step * 1000 + 1000, number=step)
        run.tensor(8 * MIB, step * 1000 + 10, stack="main:3 train:12")
    page = show(store_of(run))
    page.get_by_role("button", name="Show in Memory").click()
    expect(page.locator("main h2").first).to_have_text("Tensor memory grows by 8.00 MiB a step.")
    expect(page.locator(".place")).to_contain_text("train.py:12")


def test_a_page_warns_of_whatever_the_terminal_does(show):
    run = training()
    run.add("marks", start=run.rows["phases"][16]["start"], name=run.name("detail off", category="opscope"))
    run.interval("calls", 0, 10, function=run.function("main"))
    helper = Recording("helper.py")
    helper.sample("main:1", 0, 1000)
    store = store_of(run, helper)
    store.warnings += [f"File {number} was cut short." for number in range(20)]
    text = "".join(tour(show(store)).values())
    views = set(VIEWS) - {"request"}  # only a server's page has that
    warnings = {warning for by in views for warning in Table(store, stats(store, by)).warnings}
    assert len(warnings) > 21 and "detail from 4 of 8 steps" in text
    assert [own for own in {*warnings, *explain(store).warnings} if own.replace("`", "") not in text] == []


def test_gpu_ranks_open_on_their_waiting(show):
    page = show(job(2, on_device=True), "Ranks")
    expect(page.locator(".choice button")).to_have_text(["Waiting for other ranks", "Whole step"])
    page.get_by_role("application").press("ArrowRight")
    expect(page.locator(".tooltip")).to_have_text("rank 0, step 0Waiting for other ranks6.00 ms")


def test_a_finding_leads_to_its_function_whatever_was_zoomed_or_searched(show):
    run = Recording(info={"options": {}})
    for step in range(8):
        at = step * 10_000
        run.sample("main:3 tally:20", at, 6000)
        run.sample("main:4 lib.call:5", at + 6000, 4000)
        run.phase(Phase.FORWARD, at + 6000, at + 10_000, "Net", step)
        run.span("aten::mm", at + 6000, at + 10_000)
    page = show(store_of(run), "Python")
    page.locator(".frame", has_text="lib.call").click()
    page.get_by_role("tab", name="Overview").click()
    page.get_by_role("button", name="Show in Python").first.click()
    expect(page.locator(".frame:not(.faded)")).to_have_text(re.compile("^tally"))


def test_one_stall_does_not_flatten_the_heat_map_and_red_is_the_straggler():
    ranks = [Recording(f"rank {rank}", rank=rank) for rank in range(2)]
    at = 0
    for step in range(30):
        works = (2_000_000 if step == 9 else 2000, 8000)
        for run, work in zip(ranks, works, strict=True):
            run.phase(Phase.STEP, at, at + max(works) + 100, number=step)
            run.span("aten::mm", at, at + work)
            run.span("gloo:all_reduce", at + work, at + max(works) + 100, SpanKind.COLLECTIVE)
        at += max(works) + 100
    own_work, waiting, _ = blocks_of(data_of(report_page(store_of(*ranks), ["job"]))["Ranks"], "heatmap")
    assert (own_work["range"], waiting["range"]) == ([2000, 8000], [6000, 0])


def test_a_search_takes_a_wildcard_and_more_rows_keep_the_focus(show):
    page = show(transformer(60), "Layers")
    page.get_by_role("searchbox").first.fill("layer")
    page.get_by_role("button", name="Show more").press("Enter")
    assert page.evaluate("document.activeElement.tagName") != "BODY"
    page.get_by_role("searchbox").first.fill("layer.59.*.query")
    expect(page.locator("tbody tr", has_text="query")).to_have_count(1)


def test_the_diff_page_has_ranks_and_leads_with_the_chosen_view(show, tmp_path):
    write_diff_page(Comparison(Side(job(2), "a"), Side(job(3), "b")), tmp_path / "diff.html", "name")
    row = cells(show(tmp_path / "diff.html"), "Largest changes")["aten::mm"]
    assert (row["Rank in A"], row["Rank in B"]) == ("1", "2")


def test_a_search_finds_an_operator_by_its_shape(show, report):
    page = show(report, "Operators")
    page.get_by_label("Search names").fill("[8,4]")
    assert list(cells(page, "Operators and spans")) == ["aten::mm"]


def test_a_narrow_table_says_that_it_has_more_columns(show, report):
    expect(show(report, "Operators", width=390).get_by_text("Scroll sideways")).to_be_in_viewport()
    expect(show(report, "Operators").get_by_text("Scroll sideways")).to_have_count(0)


def test_the_arrow_keys_read_a_zoomed_chart(show, report):
    page = show(report, address="#overview?step-time.zoom=3.5_6.5")
    page.get_by_role("application", name="step").first.focus()
    press(page, "ArrowRight")
    expect(page.locator(".tooltip b")).to_contain_text("Step 4:")


def test_the_operator_with_a_convolutions_time_has_its_bound(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1e12,1e11")
    run, detail = Recording(), {"dims": [[1000, 1000], [1000, 1000]], "types": ["float"] * 2}
    run.span("aten::mm", 0, 4000, own=10, detail=detail)
    run.span("backend::product", 5, 3990, detail=detail, depth=1)
    run.span("aten::as_strided", 3990, 3995, detail=detail, depth=1)
    rows = {row.name: row for row in stats(store_of(run), "shape").rows}
    assert (rows["backend::product"].bound, rows["backend::product"].flops) == ("compute", None)
    assert rows["aten::as_strided"].bound is None
