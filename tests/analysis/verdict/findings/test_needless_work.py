"""Arithmetic that is not needed or is slow, advice, and the whole run."""

import pytest
from handmade import Recording, at, store_of
from handmade_loops import shares
from recorded import record

import opscope
from opscope.analysis.verdict.explain import explain
from opscope.formats.kinds import Phase, SampleState, Sleep, SpanKind


def steps_of(*calls, notes=(), versions=None, steps=8):
    """Each call is an operator, its detail and its microseconds, or a function that gives a step's."""
    peaks = {"note": "peaks", "flops_per_s": 1e11, "bytes_per_s": 1e11, "by_dtype": {"bfloat16": 5e9}}
    run, start = Recording(info={"options": {}, "notes": [peaks, *notes], "versions": versions or {}}), 0
    for step in range(steps):
        began = start
        for name, detail, dur in (call(step) if callable(call) else call for call in calls):
            kind = SpanKind.GRAPH_OPERATOR if "op_type" in detail else SpanKind.OPERATOR
            run.span(name, start, start := start + dur, kind, detail=detail)
        run.phase(Phase.STEP, began, start, "step", step)
        run.phase(Phase.FORWARD, began, start)
    return explain(store_of(run))


def product(dur, dtype="float32"):
    """It needs 1,000 microseconds at the limit of float32."""
    return "aten::mm", {"dims": [[250, 200], [200, 1000]], "types": [dtype] * 2}, dur


def looks(*batches, width):
    return [
        {"note": "padding", "time_ns": at(n), "calls": 1, "rows": len(own), "width": width, "lengths": own}
        for n, own in enumerate(batches)
    ]


@pytest.mark.parametrize(
    ("batches", "gains", "advice"),
    [
        ([[25, 25], [25, 25]], (0.75, 0.75, 0.75), "only to its longest"),
        ([[100, 10], [10, 100]], (0, 0.45, 0.45), "like lengths"),
        ([[100, 10, 10, 10]], (0, 0, 0.675), "Pack"),
    ],
)
def test_padding_gets_the_simplest_fix_that_has_most_of_the_gain(batches, gains, advice):
    verdict = steps_of(product(1200), notes=looks(*batches, width=100))
    (finding,) = verdict.findings
    assert finding.kind == "padding" and advice in finding.advice
    assert tuple(finding.figures.values()) == pytest.approx(gains)
    assert verdict.padding_share == pytest.approx(gains[2])


def test_a_little_padding_is_an_observation():
    verdict = steps_of(product(1200), notes=looks([100, 80], width=100))
    assert verdict.verdict == "healthy" and "10.0% of the input's slots" in " ".join(verdict.observations)


def test_a_type_that_the_cpu_emulates_is_a_finding_and_a_narrower_one_is_not():
    (finding,) = steps_of(product(20_000, "bfloat16")).findings
    assert (finding.kind, finding.gain) == ("precision", pytest.approx(1 - 1000 / 0.75 / 20_000))
    assert steps_of(product(1200)).verdict == "healthy"


def test_a_kernel_far_below_the_machines_rate():
    detail = {
        "op_type": "ConvInteger",
        "dims": [[1, 64, 28, 28], [64, 64, 3, 3]],
        "types": ["uint8"] * 2,
        "output_dims": [[1, 64, 28, 28]],
    }
    (finding,) = steps_of(("conv_quant", detail, 10_000)).findings
    assert (finding.kind, finding.figures) == ("slow-kernel", {"operator": "ConvInteger"})
    assert "float32" in finding.advice and finding.gain == pytest.approx(0.88, abs=0.01)
    assert not steps_of(("conv_quant", detail, 2000)).findings


@pytest.mark.parametrize("has_its_own_shape", [False, True])
def test_one_call_that_stalled_is_no_slow_kernel(has_its_own_shape):
    def call(step):
        name, detail, dur = product(200_000 if step == 4 else 1200)
        detail["dims"][0][0] += step * has_its_own_shape
        return name, detail, dur

    assert not steps_of(call).findings
    assert [own.kind for own in steps_of(product(25_000)).findings] == ["slow-kernel"]


@pytest.mark.parametrize(("at_first", "expected"), [(1200, []), (25_000, ["slow-kernel"])])
def test_two_slow_calls_are_no_slow_kernel_if_the_warm_up_had_a_quick_one(at_first, expected):
    found = steps_of(lambda step: product(25_000 if step else at_first), steps=3).findings
    assert [own.kind for own in found] == expected


@pytest.mark.parametrize(
    ("device", "kernel", "advice"),
    [
        ("NVIDIA A100-SXM4-40GB", "ampere_sgemm_128x64_tn", "set_float32_matmul_precision"),
        ("Tesla T4", "volta_sgemm_128x64_tn", "float16"),
        ("NVIDIA A100-SXM4-40GB", "cutlass_80_tensorop_s1688gemm_128x128_32x3_tn_align4", None),
    ],
)
def test_float32_products_off_the_tensor_cores(device, kernel, advice):
    run = Recording(info={"format": "kineto", "device_name": device})
    stream = run.thread("7", "cuda:0")
    for step in range(1, 9):
        run.phase(Phase.STEP, 100 * step, 100 * step + 100, "step", step)
        run.span("cudaLaunchKernel", 100 * step + 5, 100 * step + 6, SpanKind.API, link=step)
        run.span(kernel, 1000 * step, 1000 * step + 1000, SpanKind.KERNEL, track=stream, link=step)
    found = explain(store_of(run)).findings
    assert [(own.kind, advice in own.advice) for own in found] == [("precision", True)] * bool(advice)


def test_gradients_that_are_reduced_in_every_micro_batch():
    run = Recording(info={"options": {}})
    for step in range(8):
        for micro in range(4):
            start = 4100 * step + 1000 * micro
            run.phase(Phase.BACKWARD, start, start + 1000)
            run.span("aten::mm", start, start + 400)
            run.span("gloo:all_reduce", start + 400, start + 1000, SpanKind.COLLECTIVE)
        run.phase(Phase.OPTIMIZER, start + 1000, start + 1100, "SGD", step)
    (finding,) = explain(store_of(run)).findings
    assert finding.figures["reductions_per_step"] == 4 and "no_sync" in finding.advice
    assert finding.gain == pytest.approx(1800 / 4100, abs=0.01)


def chores(*times, start_up=0, ours=0):
    run = Recording(info={"options": {}})
    run.switch("on", 0)
    run.sample("main:1 prepare:3", 0, start_up)
    if ours:
        run.phase(Phase.OPSCOPE, start_up, start_up + ours)
        run.sample("main:2 opscope.build:1 lib.run:1", start_up, ours, SampleState.WAITING)
    for step in range(20):
        began = start = start_up + ours + 10_000 * step
        for number, time in enumerate(times):
            run.sample(f"main:{9 + number} chore{number}:2", start, time)
            start += time
        run.phase(Phase.FORWARD, start, began + 10_000)
        run.span("aten::mm", start, began + 10_000)
        run.sample("main:5 lib._call_impl:1", start, began + 10_000 - start, SampleState.OPERATOR)
        run.phase(Phase.STEP, began, began + 10_000, "step", step)
    return explain(store_of(run))


def test_several_small_causes_come_with_their_joint_gain():
    verdict = chores(1300, 1200, 1100)
    assert [own.where.function for own in verdict.findings] == ["chore0", "chore1", "chore2"]
    assert verdict.joint_gain == pytest.approx(0.36) and "together saves up to 36%" in verdict.headline
    assert chores(1300, 1200).verdict == "healthy"


@pytest.mark.parametrize("ours", [0, 7_000_000], ids=["later", "while the probe is compiled"])
def test_a_gain_is_also_set_against_the_whole_run(ours):
    verdict = chores(5000, start_up=800_000, ours=ours)
    (finding,) = verdict.findings
    assert (finding.gain, finding.wall_gain, finding.is_at_most) == (
        pytest.approx(0.5),
        pytest.approx(0.1),
        True,
    )
    shares = {(row.stage, row.where.function): row.share for row in verdict.wall}
    assert shares == pytest.approx(
        {("start-up", "prepare"): 0.8, ("infer", None): 0.1, ("infer", "chore0"): 0.1}
    )


def test_generation_and_a_reward_are_told_from_training(tmp_path):
    pytest.importorskip("torch")
    done = record(
        tmp_path,
        """
        import time, torch
        model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def judge(texts):
            time.sleep(0.1)
            return texts.float().mean()
        for _ in range(6):
            texts = torch.randint(2, 50, (2, 4))
            with torch.no_grad():
                model.eval()
                for _ in range(5):
                    texts = torch.cat([texts, model(texts)[:, -1:].argmax(-1)], 1)
            reward = judge(texts)
            (model.train()(texts).mean() * reward).backward()
            optimizer.step()
        """,
    )
    trace = opscope.load(done.capture)
    counts = {row["stage"]: row["count"] for row in trace.stats("stage")}
    assert counts == {"start-up": 1, "train": 6, "prefill": 6, "decode": 24}
    (finding,) = trace.explain().findings
    assert (finding["kind"], finding["where"]["function"]) == ("blocked", "judge")
    assert "time.sleep" in finding["evidence"]


def test_graph_breaks_and_a_recompile_limit(tmp_path):
    pytest.importorskip("torch")
    record(
        tmp_path,
        """
        import opscope, torch
        class Block(torch.nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                if x.sum() > 1e9:
                    x = x / 2
                return x.tanh()
        def tagged(model, x, tag):
            for layer in model:
                x = torch.nn.Linear.forward(layer, x).tanh() * (2 if tag.endswith("!") else 1)
            return x
        model, x = torch.nn.Sequential(*(Block(8, 8) for _ in range(12))), torch.ones(2, 8)
        with torch.no_grad():
            with opscope.profile("breaks"):
                compiled = torch.compile(model, backend="aot_eager")
                for _ in range(400):
                    compiled(x)
            torch._dynamo.config.recompile_limit = 1
            with opscope.profile("limit"):
                compiled = torch.compile(tagged, backend="eager")
                for step in range(800):
                    compiled(model, x, str(step))
        """,
    )
    (finding,) = opscope.load(tmp_path / "breaks").explain().findings
    assert finding["kind"] == "graph-breaks" and finding["where"]["line"] == 6
    assert "branching" in finding["graph_breaks"][0]["reason"]
    verdict = opscope.load(tmp_path / "limit").explain()
    assert [(own["kind"], own["where"]["function"]) for own in verdict.findings] == [
        ("not-compiled", "tagged")
    ]
    assert verdict.compiled_share == 0


def test_a_wait_for_the_engine_that_is_shorter_than_a_samples_period_is_arithmetic():
    run = Recording(info={"options": {}, "has_waits": True})
    engine = run.thread("engine")
    for start in range(0, 200_000, 10_000):
        run.phase(Phase.STEP, start, start + 10_000, "step", start // 10_000)
        run.phase(Phase.FORWARD, start, start + 100)
        run.span("dot", start + 100, start + 2000, SpanKind.GRAPH_OPERATOR, track=engine)
        run.sample("main:6 lib.read:1", start - 3500, 5000, SampleState.WAITING, sleep=Sleep.LOCK)
        run.sample("main:7 log:2", start + 1500, 5000)
    assert {row.cause for row in explain(store_of(run)).budget} == {"arithmetic", "other host work"}


def test_work_outside_jit_gets_advice_for_jax(tmp_path):
    pytest.importorskip("jax")
    done = record(
        tmp_path,
        """
        import jax, jax.numpy as jnp
        gradients = jax.jit(jax.grad(lambda weights: sum(own.sum() for own in weights)))
        def update(weights, slopes):
            return [own - 0.1 * jnp.tanh(slope) for own, slope in zip(weights, slopes)]
        weights = [jnp.ones(4) for _ in range(40)]
        for _ in range(200):
            weights = update(weights, gradients(weights))
        """,
    )
    (finding,) = opscope.load(done.capture).explain().findings
    assert (finding["kind"], finding["where"]["function"]) == ("not-compiled", "update")
    assert "jax.jit" in finding["advice"] and "torch" not in finding["advice"]


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_that_updates_each_tensor_by_itself_is_part_of_the_advice(tmp_path, fused):
    pytest.importorskip("torch")
    source = f"""
        import torch
        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100)))
        optimizer = torch.optim.AdamW(model.parameters(), fused={fused})
        for _ in range(30):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """
    finding = opscope.load(record(tmp_path, source).capture).explain().findings[0]
    assert finding["kind"] == "dispatch-bound" and ("fused=True" in finding["advice"]) != fused


def test_slow_kernels_of_two_types_are_one_finding_together():
    def node(kind, flops):
        return {"op_type": kind, "dims": [[8, 8]], "types": ["float32"], "flops": flops, "output_bytes": 4}

    slow = [("a", node("convolution", 10**7), 2500), ("b", node("dot", 10**7), 2000)]
    rest = ("c", node("dot", 5 * 10**8), 5500)
    (finding,) = steps_of(*slow, rest).findings
    assert (finding.figures, finding.gain) == ({"operator": "convolution"}, pytest.approx(0.41, abs=0.01))
    assert not steps_of(slow[0], ("c", node("dot", 7 * 10**8), 7500)).findings


@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_that_start_anew_for_each_short_epoch(tmp_path, is_persistent):
    pytest.importorskip("torch")
    source = f"""
        import torch
        torch.set_num_threads(1)
        model = torch.nn.Linear(256, 256)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(
            torch.ones(2, 256), batch_size=None, num_workers=2, persistent_workers={is_persistent}
        )
        for _ in range(25):
            for row in loader:
                model(row.expand(256, 256)).sum().backward()
                optimizer.step()
    """
    findings = opscope.load(record(tmp_path, source).capture).explain().findings
    advised = [own["where"]["function"] for own in findings if "persistent_workers" in own["advice"]]
    assert advised == ["<module>"] * (not is_persistent)


def test_gradients_are_unused_only_in_their_stage():
    """The body's backward pass is half of each step, and it is not trained in steps 11 to 20 of 41."""
    stage = {"note": "gradients", "unused": [["Net", "body", 7]], "trained": [["Net", "head"]]}
    notes = [{"note": "gradients"}, *[stage | {"since_ns": at(11_000)}] * 2]
    run = Recording(info={"options": {}, "notes": [*notes, {"note": "gradients", "since_ns": at(21_000)}]})
    body, head = run.layer("body"), run.layer("head")
    for step, start in enumerate(range(0, 41_000, 1000)):
        run.phase(Phase.STEP, start, start + 1000, "step", step)
        run.phase(Phase.FORWARD, start, start + 400)
        run.phase(Phase.BACKWARD, start + 400, start + 1000)
        for layer, since, until in ((body, 0, 300), (head, 300, 400), (head, 400, 500), (body, 500, 1000)):
            run.span("aten::mm", start + since, start + until, layer=layer)
    assert shares(run)["unused gradients"] == pytest.approx(10 / 40 / 2)
