"""JAX runs in processes of its own, since its threads would make every later fork of this one unsafe."""

import json
import textwrap

import pytest
from recorded import counts, record, rows, write
from support import python

import opscope
from opscope.formats.kinds import Phase

MODEL = """
import json, os, threading, time
import jax, jax.numpy as jnp, numpy as np

def loss(weights, x):
    with jax.named_scope("encoder"), jax.named_scope("dense"):
        x = jax.checkpoint(lambda weight: jnp.tanh(x @ weight + 1))(weights[0])
    with jax.named_scope("head"):
        return jnp.sum(x @ weights[1])

@jax.jit
def step(weights, x):
    return jax.tree.map(lambda weight, slope: weight - 1e-3 * slope, weights, jax.grad(loss)(weights, x))

x = np.full((128, 128), 0.01, np.float32)
def train(steps):
    weights = [jax.device_put(x)] * 2
    for _ in range(steps):
        weights = step(weights, x)
    return weights
"""
RECORDINGS = """
import opscope
from opscope import profiler

expected = np.asarray(train(120)[0])
with opscope.profile("window.opscope", steps="100:110"):
    assert np.array_equal(train(120)[0], expected)
with opscope.profile("split.opscope", fusion="split"):
    train(2)
train(50)  # still running when the next recording begins
with opscope.profile("keep.opscope"):
    with opscope.span("training"):
        jax.block_until_ready(train(3))
    time.sleep(0.01)
    jnp.cos(x)

with opscope.profile("threads.opscope") as recording:
    threads = [threading.Thread(target=train, args=(40,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    recording.stats()
    for thread in threads:
        thread.join()

with opscope.profile("theirs.opscope"):
    train(1)
    with jax.profiler.trace("their-trace"):
        jax.block_until_ready(train(2))
    train(4)
with opscope.profile("contended.opscope"):
    served, is_over = [], threading.Event()
    def serve():
        while not is_over.is_set():
            served.append(jax.block_until_ready(train(1)))
    (server := threading.Thread(target=serve)).start()
    with jax.profiler.trace("their-contended-trace"):
        train(1)
    is_over.set(), server.join()
open("served", "w").write(str(len(served)))
with jax.profiler.trace("their-longer-trace"), opscope.profile("inside-theirs.opscope"):
    train(1)
options = jax.profiler.ProfileOptions()
options.host_tracer_level = 0
with opscope.profile("blind.opscope"), jax.profiler.trace("their-empty-trace", profiler_options=options):
    train(1)

for symbolic in (True, False):
    name = f"{symbolic}.json"
    profiler.set_config(filename=name, profile_symbolic=symbolic, profile_imperative=not symbolic)
    profiler.set_state("run")
    train(1), jnp.cos(x)
    profiler.set_state("stop")
    profiler.dump()

def scale(x, factor):
    with jax.named_scope("cell"):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.pure_callback(np.sin, x, x) * factor, x)
scale = jax.jit(scale, static_argnames="factor")
with opscope.profile("recompiles.opscope"):
    scale(x, 2), scale(x, 2), scale(x[:5], 2), scale(x[:5], factor=3)
    try:
        step(None, x)
    except TypeError:
        train(1)

@jax.jit
def accumulate(total):
    total[...] = jax.lax.fori_loop(0, 40, lambda _, y: jnp.sin(y @ y), total[...])
total = jax.new_ref(jnp.ones((256, 256)))
with opscope.profile("no-result.opscope"):
    accumulate(total), accumulate(total)

ahead, mapped = jax.jit(loss).lower([x, x], x).compile(), jax.pmap(lambda x: x @ x)
with opscope.profile("other-calls.opscope"):
    ahead([x, x], x), mapped(x[None])
    jax.grad(lambda x: jax.nn.log_softmax(x).sum())(x)

outer_grad = jax.grad(jax.jit(loss))
outer_grad([x, x], x)
with opscope.profile("outer-grad.opscope"):
    outer_grad([x, x], x), outer_grad([x, x], x)

def scoped(name, function):
    return jax.named_call(function, name=name)
def cell(x, weight):
    branches = (scoped("cond", lambda x, f=f: f(x @ weight)) for f in (jnp.sin, jnp.cos))
    return jax.lax.cond(weight[0, 0] > 0, *branches, x), None
def recurrent(weights, x):
    x, _ = scoped("Net.unroll", jax.lax.scan)(scoped("body", cell), x, weights)
    return scoped("eqx.nn.Linear", jnp.dot)(x, x).sum()
looping = jax.jit(jax.grad(scoped("Net", recurrent)))
with opscope.profile("loops.opscope"):
    for _ in range(2):
        looping(np.stack([x, -x, x]), x)

metric = jax.jit(lambda weights: weights[0].mean())
with opscope.profile("with-metric.opscope", steps="10:20"):
    for batch in range(30):
        weights = train(1)
        if batch % 10 == 0:
            metric(weights)

jax.config.update("jax_compilation_cache_dir", "compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for name in ("saved", "loaded"):
    jax.clear_caches()
    with opscope.profile(f"{name}.opscope"):
        train(2), outer_grad([x, x], x)
for name in ("two-saved", "two-loaded"):
    jax.clear_caches()
    with opscope.profile(f"{name}.opscope"):
        alike = jax.jit(scoped("wave", lambda x: jnp.sin(x)))
        alike(x[0]), alike(x[0, :5])

assert type(step).__flags__ & 1 << 11, "calls are fast again"
assert isinstance(jax._src.lib._profiler.ProfilerSession, type)
assert not jax._src.monitoring.get_scalar_listeners()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    python(write(folder, MODEL + RECORDINGS), cwd=folder)
    return folder


def operators(capture):
    return {name: row["count"] for name, row in rows(capture).items() if row["category"] == "operator"}


def details(capture):
    store = opscope.load(capture).store
    used = store.rows("SELECT DISTINCT detail FROM spans WHERE detail > 0")
    return [json.loads(store.dimensions.details[number].json) for (number,) in used]


def test_a_window_holds_exactly_its_steps_though_dispatch_runs_ahead(folder):
    assert set(operators(folder / "window.opscope").values()) == {10}
    store = opscope.load(folder / "window.opscope").store
    steps = store.rows(f"SELECT number FROM phases WHERE phase = {Phase.FORWARD:d} ORDER BY number")
    assert steps == [(number,) for number in range(100, 110)]


def test_steps_keep_pace_with_their_work(folder):
    store = opscope.load(folder / "window.opscope").store
    last_call = f"SELECT max(start + dur) FROM phases WHERE phase = {Phase.FORWARD:d}"
    done_by_then = store.rows(f"SELECT count(*) FROM spans WHERE start < ({last_call}) GROUP BY name")
    assert min(done_by_then) >= (9,)


def test_scopes_are_layers_forward_and_backward(folder):
    layers = rows(folder / "window.opscope", "layer")
    assert set(layers) == {"", "encoder", "encoder.dense", "head"}
    dense = layers["encoder.dense"]
    assert (dense["model"], dense["count"]) == ("step", 10)
    assert dense["forward_us"] > 0 < dense["backward_us"]


def layer_outline(capture):
    return {
        (row["model"], row["name"]): (row["count"], row["forward_us"] > 0, row["backward_us"] > 0)
        for row in opscope.load(capture).stats("layer")
    }


def test_a_gradient_outside_jit_has_its_backward_pass_and_compiles_nothing_anew(folder):
    capture = folder / "outer-grad.opscope"
    names = ("", "encoder", "encoder.dense", "head")
    assert layer_outline(capture) == {("loss", name): (2, True, True) for name in names}
    assert "compile loss" not in counts(capture)


def test_layers_count_their_own_calls_around_loops_and_branches(folder):
    assert {name: row["count"] for name, row in rows(folder / "loops.opscope", "layer").items()} == {
        "": 2,
        "Net": 2,
        "Net.unroll": 2,
        "Net.unroll.body": 6,
        "Net.unroll.body.cond": 6,
        "Net.Linear": 2,
    }


def test_programs_from_the_cache_on_disk_keep_their_layers_and_shapes(folder):
    saved, loaded = folder / "saved.opscope", folder / "loaded.opscope"
    assert layer_outline(loaded) == layer_outline(saved)
    assert layer_outline(loaded)["loss", "head"] == (1, True, True)
    assert sorted(map(str, details(loaded))) == sorted(map(str, details(saved)))


def test_cached_programs_that_differ_only_in_shape_get_no_guessed_one(folder):
    assert sorted(found["output_dims"] for found in details(folder / "two-saved.opscope")) == [[[5]], [[128]]]
    loaded = folder / "two-loaded.opscope"
    assert not any("output_dims" in found for found in details(loaded))
    assert rows(loaded, "layer")["wave"]["count"] == 2
    assert "cannot be told apart" in opscope.load(loaded).store.warnings[0]


def test_split_gives_each_operator_a_row_and_is_undone(folder):
    split, keep = details(folder / "split.opscope"), details(folder / "keep.opscope")
    assert {"tanh", "add", "dot"} <= {detail["op_type"] for detail in split}
    assert all(len(detail.get("sources", ())) <= 1 for detail in split)
    fused, *_ = [
        detail for detail in keep if any(source.endswith("/tanh") for source in detail.get("sources", ()))
    ]
    assert len(fused["sources"]) > 1
    assert (fused["output_dims"], fused["output_bytes"]) == ([[128, 128]], 128 * 128 * 4)


def test_operators_lie_inside_their_span_and_eager_ones_are_no_steps(folder):
    found = operators(folder / "keep.opscope")
    (cosine,) = [name for name in found if "cos" in name]
    assert found.pop(cosine) == 1
    assert set(found.values()) == {3}
    trace = opscope.load(folder / "keep.opscope")
    outside = trace.sql(
        """SELECT node.name FROM spans node JOIN spans around ON around.name = 'training'
        AND node.category = 'operator'
        AND node.start_us NOT BETWEEN around.start_us - 200 AND around.start_us + around.duration_us + 200"""
    )
    assert [row["name"] for row in outside] == [cosine]
    assert trace.store.rows(f"SELECT count(*) FROM phases WHERE phase = {Phase.FORWARD:d}") == [(3,)]


def test_threads_lose_nothing_to_a_flush(folder):
    assert set(operators(folder / "threads.opscope").values()) == {120}


def test_the_programs_own_trace_and_the_capture_both_get_their_operators(folder):
    assert set(operators(folder / "theirs.opscope").values()) == {7}
    name = next(iter(operators(folder / "theirs.opscope")))
    assert counts(next(folder.glob("their-trace/**/*.trace.json.gz")))[name] == 2
    assert counts(next(folder.glob("their-longer-trace/**/*.trace.json.gz")))[name] == 1
    store = opscope.load(folder / "inside-theirs.opscope").store
    assert not store.complete
    assert "only in the program's own" in store.warnings[0]
    assert "held no operators" in opscope.load(folder / "blind.opscope").store.warnings[0]


def test_a_trace_that_starts_while_another_thread_calls(folder):
    found = operators(folder / "contended.opscope")
    assert set(found.values()) == {int((folder / "served").read_text()) + 1}
    assert set(found) <= set(counts(next(folder.glob("their-contended-trace/**/*.trace.json.gz"))))


def test_a_call_without_a_result_is_waited_for(folder):
    assert max(operators(folder / "no-result.opscope").values()) >= 80
    assert {count % 2 for count in operators(folder / "no-result.opscope").values()} == {0}


def test_pmap_and_compiled_functions_are_models_and_eager_gradients_are_not(folder):
    store = opscope.load(folder / "other-calls.opscope").store
    called = store.rows(f"SELECT name FROM phases WHERE phase = {Phase.FORWARD:d} ORDER BY start")
    assert [store.dimensions.names[name].name for (name,) in called] == ["loss", "pmap"]
    assert {row["model"] for row in opscope.load(folder / "other-calls.opscope").stats("layer")} == {
        "loss",
        "pmap",
    }


def test_a_function_that_is_called_now_and_then_does_not_pace_a_window(folder):
    assert rows(folder / "with-metric.opscope", "layer")["encoder.dense"]["count"] == 10


def test_profile_symbolic_and_profile_imperative_select(folder):
    jitted = set(operators(folder / "window.opscope"))
    for symbolic in (True, False):
        names = {
            event["name"] for event in json.loads((folder / f"{symbolic}.json").read_text())["traceEvents"]
        }
        assert names & jitted == (jitted if symbolic else set())
        assert any("cosine" in name for name in names) != symbolic


def test_compile_time_stands_apart_and_recompiles_say_why(folder):
    capture = folder / "recompiles.opscope"
    assert counts(capture)["compile scale"] == 3
    assert set(rows(capture, "layer")) == {"", "cell", "encoder", "encoder.dense", "head"}
    (process,) = opscope.load(capture).store.dimensions.processes
    notes = [note for note in process.info["notes"] if note["note"] == "recompile"]
    assert [(note["function"], note["reason"]) for note in notes] == [
        ("scale", "x changed from float32[128, 128] to float32[5, 128]"),
        ("scale", "factor changed from 2 to 3"),
    ]


def test_an_unchanged_script_is_flushed_as_it_goes_and_a_kill_says_what_it_lost(tmp_path):
    source = """
import opscope
train(30)
while not any(row["count"] == 30 for row in opscope.load("out.opscope").stats()):
    time.sleep(0.5)
os.kill(os.getpid(), 9)
"""
    done = record(tmp_path, MODEL + source, check=False)
    assert set(operators(done.capture).values()) == {30}
    assert "latest operators from JAX" in " ".join(opscope.load(done.capture).store.warnings)


def test_a_helper_that_is_jitted_does_not_set_the_pace_of_training(tmp_path):
    source = """
        gradients = jax.jit(jax.grad(loss))

        @jax.jit
        def correct(moments):
            return jax.tree.map(lambda own: own / 0.9, moments)

        weights, moments = [x, x], [jnp.ones(2)] * 200
        for _ in range(30):
            weights = [own - slope for own, slope in zip(weights, gradients(weights, x))]
            moments = correct(correct(moments))
    """
    (summary,) = opscope.load(record(tmp_path, MODEL + textwrap.dedent(source)).capture).stats("step")[
        "summary"
    ]
    assert (summary["name"], summary["steps"]) == ("loss", 30)


def test_products_and_convolutions_have_their_flops(tmp_path):
    source = """
        def loss(weights, images):
            hidden = jax.lax.conv_general_dilated(images, weights[0], (2, 2), "VALID")
            return jnp.einsum("bchw,cd->bhwd", hidden, weights[1])

        step, weights = jax.jit(loss), [jnp.ones((16, 8, 3, 3)), jnp.ones((16, 24))]
        for _ in range(4):
            jax.block_until_ready(step(weights, np.ones((2, 8, 33, 33), np.float32)))
    """
    capture = record(tmp_path, MODEL + textwrap.dedent(source)).capture
    found = {
        row["flops"] // row["count"] for row in opscope.load(capture).stats("shape") if row["matrix_flops"]
    }
    places = 2 * 16 * 16
    assert found == {2 * places * 16 * 8 * 3 * 3, 2 * places * 16 * 24}


def test_the_programs_trace_works_if_it_starts_during_a_threads_first_call(tmp_path):
    """Our profiler starts in that call, just after it has asked for the backend."""
    source = """
        import threading, time, jax, opscope

        double, ask, is_asked = jax.jit(lambda x: 2 * x), jax.default_backend, threading.Event()
        double(1.0).block_until_ready()

        def ask_slowly():
            is_asked.set(), time.sleep(0.5)
            return ask()

        with opscope.profile("out"):
            jax.default_backend = ask_slowly
            (thread := threading.Thread(target=double, args=(1.0,))).start()
            assert is_asked.wait(30)
            jax.default_backend = ask
            with jax.profiler.trace("theirs"):
                double(1.0).block_until_ready()
            thread.join()
    """
    python(write(tmp_path, source), cwd=tmp_path)
    assert list(tmp_path.glob("theirs/**/*.xplane.pb"))
