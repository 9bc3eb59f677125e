import json
import sys
from pathlib import Path

import pytest
from recorded import record
from support import python

import opscope

pytestmark = pytest.mark.long

torch = pytest.importorskip("torch")
sites = pytest.importorskip("opscope.recording.probes.torch.sites")

PROGRAM = Path(__file__).with_name("compiled_program.py")


class Run:
    def __init__(self, folder):
        self.folder = folder
        done = python(PROGRAM, cwd=folder, timeout=550)
        self.facts, self.stderr = json.loads(done.stdout), done.stderr

    def load(self, name):
        return opscope.load(self.folder / name)

    def layers(self, name):
        return {row["name"]: row for row in self.load(name).stats(by="layer")}

    def counts(self, name, kind):
        rows = self.load(name).sql(f"SELECT name, count(*) AS n FROM spans WHERE kind = '{kind}' GROUP BY 1")
        return {row["name"]: row["n"] for row in rows}

    def kernels(self, name):
        return list(self.load(name).sql("SELECT * FROM spans WHERE name LIKE 'cpp_fused%'"))

    def notes(self, name, kind):
        (process,) = (p for p in self.load(name).store.dimensions.processes if not p.is_child)
        return [note for note in process.info["notes"] if note["note"] == kind]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("compile"))


def shape_of(layers):
    return {name: (row["model"].partition("#")[0], row["type"], row["count"]) for name, row in layers.items()}


def test_nothing_fails_or_changes_the_results(run):
    assert "could not record" not in run.stderr
    assert run.facts["fresh"] == run.facts["cached"] == run.facts["unrecorded"]
    assert run.facts["graphs added"] == 0


@pytest.mark.parametrize("capture", ["fresh", "cached", "split", "own backend"])
def test_layers_are_those_of_eager_mode_forward_and_backward(run, capture):
    layers = run.layers(capture)
    assert shape_of(layers) == shape_of(run.layers("eager"))
    assert all(row["forward_us"] > 0 and row["backward_us"] > 0 for row in layers.values())


def test_the_cache_serves_the_same_model_but_lends_no_names_to_another(run):
    assert run.facts["cached hits"] > 0
    assert {"blocks.a.norm", "blocks.b.act"} <= run.layers("renamed").keys()
    assert not any("left" in name for name in run.layers("renamed"))


def test_a_kernel_used_twice_names_its_sources_and_each_callers_layer(run):
    forward = [k for k in run.kernels("fresh") if "aten::relu" in json.loads(k["args"])["sources"]]
    assert sorted(kernel["layer"] for kernel in forward) == ["blocks.left"] * 3 + ["blocks.right"] * 3
    assert all("aten::native_layer_norm" in kernel["args"] for kernel in forward)
    assert {kernel["kind"] for kernel in run.kernels("fresh")} == {"graph_operator"}
    assert any("estimates" in note["text"] for note in run.notes("fresh", "warning"))


def test_a_fused_kernels_time_goes_whole_to_its_layers_in_fixed_shares(run):
    shares = []
    for kernel in run.kernels("fresh"):
        if "aten::relu" in json.loads(kernel["args"])["sources"]:
            start, duration = kernel["start_us"], kernel["duration_us"]
            query = f"SELECT name, self_us FROM layers WHERE start_us BETWEEN {start} AND {start + duration}"
            parts = {row["name"]: row["self_us"] for row in run.load("fresh").sql(query) if row["self_us"]}
            assert parts.keys() == {f"{kernel['layer']}.norm", f"{kernel['layer']}.act"}
            assert sum(parts.values()) == pytest.approx(duration, abs=0.01)
            shares.append(parts[f"{kernel['layer']}.act"] / duration)
    assert shares == pytest.approx([shares[0]] * 6, abs=0.01)


def test_the_loops_of_a_kernel_weigh_by_their_bytes_and_views_weigh_nothing():
    graph, aten = torch.fx.Graph(), torch.ops.aten
    nodes = {}
    for path, operator in {"a": aten.sin, "b": aten.cos, "c": aten.exp, "view": aten.t}.items():
        nodes[path] = graph.call_function(operator.default)
        nodes[path].meta["nn_module_stack"] = {path: (path, "Layer")}
    mark = sites.mark_for(
        [([nodes["a"], nodes["b"], nodes["view"]], 600), ([nodes["c"]], 200)], is_fused=True
    )
    (site,) = sites.list_inductor_graph(mark, {}).sites
    assert site.stacks == {(("a", 0),): 375, (("b", 0),): 375, (("c", 0),): 250}


@pytest.mark.parametrize("capture", ["branches", "uncompiled branches", "split branches"])
def test_each_branch_of_a_cond_keeps_its_layers_and_counts(run, capture):
    found = {name: row["count"] for name, row in run.layers(capture).items()}
    assert found == {"": 3, "0": 3, "0.pre": 3, "0.yes": 2, "0.no": 1}


def test_the_parts_that_export_adds_are_no_layers(run):
    names = {"", *(f"{block}{part}" for block in "01" for part in ("", ".fc", ".norm", ".act"))}
    assert {name: row["count"] for name, row in run.layers("exported blocks").items()} == dict.fromkeys(
        names, 1
    )


def test_a_product_is_not_shared_with_the_layer_that_made_its_input(run):
    query = "SELECT DISTINCT layer FROM spans WHERE name IN ('aten::addmm', 'aten::mm') ORDER BY 1"
    assert [row["layer"] for row in run.load("fresh").sql(query)] == ["blocks.left.fc", "blocks.right.fc"]


def forward_of(model):
    """Python 3.10 shows methods without their class."""
    return f"{model}.forward" if sys.version_info >= (3, 11) else "forward"


def test_compile_time_stands_apart(run):
    assert run.counts("fresh", "compile")[f"torch.compile: {forward_of('Net')}"] == 1
    (row,) = run.load("fresh").sql("SELECT sum(duration_us) AS us FROM spans WHERE kind = 'compile'")
    own = run.load("fresh").sql("SELECT sum(self_us) AS us FROM layers")[0]["us"]
    assert own < row["us"]
    # Tracing runs `linear` on fake tensors, and the compiled graph never does.
    assert "aten::linear" not in {row["name"] for row in run.load("fresh").stats()}
    assert run.counts("fresh", "range")[f"compiled graph: {forward_of('Net')}"] == 3
    assert run.counts("fresh", "range")["compiled graph: backward"] == 3


def test_a_graph_from_before_the_recording_has_kernels_and_the_layers_with_weights(run):
    assert len(run.kernels("earlier")) == len(run.kernels("fresh"))
    assert any("aten::native_layer_norm" in kernel["args"] for kernel in run.kernels("earlier"))
    layers = run.layers("earlier")
    assert shape_of(layers) == {k: v for k, v in shape_of(run.layers("eager")).items() if "act" not in k}
    assert all(row["forward_us"] > 0 and row["backward_us"] > 0 for row in layers.values())
    assert any("built before" in note["text"] for note in run.notes("earlier", "warning"))


def test_split_gives_each_operator_a_row_and_is_undone(run):
    split = run.counts("split", "graph_operator")
    assert split["aten::layer_norm"] == split["aten::relu"] == split["aten::threshold_backward"] == 6
    assert "aten::mean" in run.counts("split", "operator")
    assert not run.kernels("split")
    assert len(run.kernels("restored")) == len(run.kernels("fresh"))


def test_symbolic_and_imperative_select(run):
    symbolic, imperative = set(run.facts["symbolic"]), set(run.facts["imperative"])
    assert {"aten::addmm", "aten::mm"} <= symbolic - imperative
    assert any(name.startswith("cpp_fused") for name in symbolic - imperative)
    assert {"aten::mean", "aten::add_"} <= imperative - symbolic


def test_blocks_that_share_a_graph_keep_their_own_layers(run):
    assert run.counts("regional", "compile") == {f"torch.compile: {forward_of('Block')}": 1}
    layers = run.layers("regional")
    assert layers["blocks.left.norm"]["count"] == layers["blocks.right.norm"]["count"] == 2


def test_models_passed_to_one_function_keep_their_own_layers(run):
    rows = {row["model"]: row for row in run.load("two models").stats(by="layer") if row["name"] == "fc"}
    assert [(rows[m]["count"], rows[m]["backward_us"] > 0) for m in ("Block", "Block#2")] == [
        (1, True),
        (2, False),
    ]


def test_a_model_is_the_same_one_before_and_after_it_is_compiled(run):
    assert {(row["model"], row["count"]) for row in run.load("eager first").stats(by="layer")} == {
        ("Block", 2)
    }


def test_a_recompile_is_noted_with_its_place_and_reason(run):
    note = next(note for note in run.notes("recompiled", "recompile") if note["function"] == "serve")
    assert note["file"] == str(PROGRAM)
    assert "@torch.compile" in PROGRAM.read_text().splitlines()[note["line"] - 1]
    assert "size mismatch" in note["reason"]
    assert not run.notes("fresh", "recompile")


def test_a_call_of_a_compiled_function_is_one_step_despite_graph_breaks(run):
    assert [row["step"] for row in run.load("window").sql("SELECT step FROM steps ORDER BY 1")] == [2, 3, 4]
    assert run.counts("window", "graph_operator") == {"aten::sin": 3, "aten::tanh": 3}
    assert run.counts("window", "operator") == {"aten::cos": 3}


def test_an_exported_module_has_steps_and_the_original_layers(run):
    layers, eager = run.layers("exported"), run.layers("eager")
    for name in eager.keys() - {"blocks"}:
        assert (layers[name]["type"], layers[name]["count"]) == (eager[name]["type"], 3)
        assert layers[name]["model"] == "Net"
        assert layers[name]["backward_us"] > 0
    operators = run.counts("exported", "graph_operator")
    assert operators["aten::linear"] == operators["aten::threshold_backward"] == 6
    assert "aten::linear" not in run.counts("exported", "operator")
    assert run.counts("exported", "compile") == {"torch.export": 1}
    assert len(run.load("exported").sql("SELECT * FROM steps")) == 3
    assert run.layers("exported earlier")["blocks.right.act"]["count"] == 2


def test_idle_compile_workers_do_not_delay_the_exit(tmp_path):
    source = """
        from torch._inductor.async_compile import AsyncCompile
        assert AsyncCompile.process_pool().submit(int, "7").result() == 7
    """
    done = record(tmp_path, source, env={"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    assert "could not record" not in done.stderr
    processes = opscope.load(done.capture).store.dimensions.processes
    assert [process.info["ended"] for process in processes if not process.is_child] == [True]


def test_compiled_autograd_breaks_no_more_graphs(tmp_path):
    source = """
        import torch
        torch._dynamo.config.compiled_autograd = True
        model = torch.nn.Linear(8, 8)
        torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")(torch.ones(8))
        print(sorted(torch._dynamo.utils.counters["graph_break"].values()))
    """
    done = record(tmp_path, source)
    plain = python(tmp_path / "program.py")
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
