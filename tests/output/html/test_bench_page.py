"""The page of `opscope bench` says what its terminal output does."""

from pathlib import Path

import pytest
from pages import cells, tour

from opscope.bench.case import Case, Network
from opscope.bench.comparison import compare
from opscope.bench.display import comparison_sections, fastest, warnings
from opscope.bench.results import blank_result, take_in
from opscope.output.html.bench_page import write_bench_page

expect = pytest.importorskip("playwright.sync_api").expect


def case(mode, times, profiled_ms, **settings):
    made = blank_result(f"net-{mode}", Case(Network("net", "torchvision", "net"), mode=mode, **settings))
    if times:
        take_in(made, {"times_ms": times, "setup_ms": 1.0}, Path())
        made["layers"] = [
            {
                "name": name,
                "type": "Net",
                "depth": depth,
                "total_ms": profiled_ms,
                "self_ms": profiled_ms * depth,
            }
            for depth, name in enumerate(["", "fc"])
        ]
    return made


def test_it_names_the_fastest_case_and_keeps_warnings_and_failures(show, tmp_path):
    results = [
        case("imperative", [1.0, 2.0, 4.0, 6.0, 9.0], 9.0),
        case("hybrid", [2.0] * 5, 2.0),
        case("symbolic", [], 0, batch_size=4096)
        | {"status": "out of memory", "error": "at batch 4096", "log": "a.log"},
    ]
    compare(results)
    write_bench_page(results, fastest(results), warnings(results, Path()), tmp_path / "bench.html")
    page = show(tmp_path / "bench.html")
    expect(page.locator("main h2").first).to_have_text("Fastest: net-hybrid, 2.00x as fast as imperative")
    rows = cells(page, "Time per iteration")
    assert (rows["net-hybrid"]["Median"], rows["net-hybrid"]["Speedup"]) == ("2.00 ms", "2.00×")
    assert rows["net-symbolic"]["Status"] == "out of memory"
    assert cells(page, "Where time was saved")["fc"]["Time saved"] == "+7.00 ms"
    texts = tour(page)
    printed = [note for own in comparison_sections(results, Path()) if not own.rows for note in own.notes]
    assert len(printed) == 5 and all(note in texts["Overview"] for note in printed)
    assert "9.00 ms" in texts["Layers"]


def test_over_batch_sizes_the_fastest_is_judged_by_the_sample():
    results = [case("hybrid", [2.0] * 5, 2.0, batch_size=1), case("hybrid", [4.0] * 5, 4.0, batch_size=8)]
    results[1]["name"] = "net-8"
    (section,) = fastest(results)
    assert section.heading == "Fastest for each sample: net-8, 4.00x as fast as net-hybrid"
