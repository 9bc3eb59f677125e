"""Train a small residual network with Flax NNX and nnx.jit."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
os.environ["PJRT_NPROC"] = "1"

import jax
import numpy as np
import optax
from flax import nnx

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 3000


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))


@nnx.jit
def train_step(model, optimizer, metrics, x, y):
    def loss_fn(model):
        logits = model(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits

    (loss, logits), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss, logits=logits, labels=y)
    return loss


rng = np.random.default_rng(0)
labels = rng.integers(10, size=4096, dtype="int32")
features = (rng.normal(size=(10, 32))[labels] + 2 * rng.normal(size=(4096, 32))).astype("float32")

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(32, 64, rngs=rngs), *[Block(64, rngs) for _ in range(3)], nnx.Linear(64, 10, rngs=rngs)
)
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))

ends = []
for step in range(1, steps + 1):
    rows = rng.integers(len(labels), size=32)
    loss = train_step(model, optimizer, metrics, features[rows], labels[rows])
    if step % 500 == 0:
        print(step, {name: float(value) for name, value in metrics.compute().items()})
        metrics.reset()
    ends.append(time.perf_counter())

print("loss", float(loss))
print("checksum", sum(np.abs(p).sum(dtype="float64") for p in jax.tree.leaves(nnx.state(model, nnx.Param))))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
