"""Verdicts on JAX programs."""

import textwrap

import pytest
from recorded import record
from support import python

import opscope

IMPORTS = "import jax, jax.numpy as jnp, numpy as np\n"


def test_tiny_jitted_steps_get_a_verdict(tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "step = jax.jit(lambda weights: jax.tree.map(lambda weight: weight * 0.5, weights))\n"
        "weights = {str(number): jnp.ones(8) for number in range(16)}\n"
        "for _ in range(5000):\n"
        "    weights = step(weights)\n"
    )
    assert "could not" not in python("-m", "opscope", "run", "train.py", cwd=tmp_path).stderr
    verdict = opscope.load(tmp_path / "train.opscope").explain()
    assert verdict.budget and verdict.failed_parts == []


@pytest.mark.parametrize("made", ["np.asarray", "jax.device_put"])
def test_padding_is_found_in_a_jitted_functions_batch(tmp_path, made):
    source = f"""
        @jax.jit
        def embed(table, batch):
            hidden = table[batch["ids"]]
            for _ in range(4):
                hidden = jnp.tanh(hidden @ table)
            return hidden.sum()

        table = jnp.ones((512, 512)) / 512
        ids = np.arange(16 * 256, dtype=np.int32).reshape(16, 256) % 500 + 1
        ids[:, 64:] = 0
        for _ in range(12):
            float(embed(table, {{"ids": jax.block_until_ready({made}(ids))}}))
    """
    verdict = opscope.load(record(tmp_path, IMPORTS + textwrap.dedent(source)).capture).explain()
    assert verdict.padding_share == 0.75
    assert verdict.findings[0]["kind"] == "padding" and "longest" in verdict.findings[0]["advice"]


def test_a_librarys_work_around_a_jitted_step_is_no_eager_operation(tmp_path):
    source = """
        from flax import nnx
        import optax

        model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(20)))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

        @nnx.jit
        def learn(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

        for _ in range(150):
            learn(model, optimizer, np.full((4, 8), 0.01, np.float32))
    """
    trace = opscope.load(record(tmp_path, IMPORTS + textwrap.dedent(source)).capture)
    finding = trace.explain().findings[0]
    assert finding["kind"] == "host-work" and "of flax" in finding["evidence"]
    assert {row["stage"] for row in trace.stats("stage")} == {"start-up", "train"}


@pytest.mark.parametrize("donated", [(), (0,)])
def test_an_argument_that_is_copied_for_want_of_donation(tmp_path, donated):
    source = f"""
        def store(table, row, at):
            return table.at[at].set(row)

        store, table = jax.jit(store, donate_argnums={donated}), jax.numpy.zeros((200_000, 64))
        for at in range(30):
            table = jax.block_until_ready(store(table, table[0] + 1, at))
    """
    found = opscope.load(record(tmp_path, IMPORTS + textwrap.dedent(source)).capture).explain().findings
    copying = [(own["where"]["layer"], own["advice"]) for own in found if own["kind"] == "copied-arguments"]
    assert [(layer, "donate_argnums" in advice) for layer, advice in copying] == [("store", True)] * (
        not donated
    )
