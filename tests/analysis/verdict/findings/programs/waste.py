"""Programs whose loss is beside the model, or is work of the model's that nothing needs."""

import threading
import time

import numpy as np
import torch
from parts import batch, even_mlp, fit, mlp, sgd, spin, update
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode


def train_beside(work, steps=14):
    model, (inputs, labels) = even_mlp(), batch(128, 256)
    optimizer = sgd(model)
    for _ in range(steps):
        work(model)
        update(optimizer, functional.cross_entropy(model(inputs), labels))


def report_progress(_):
    time.sleep(0.03)


def case_slow_logging():
    train_beside(report_progress)


def load_batch(_):
    """Named as input, and standing before the model, though nothing uses its result."""
    spin(200_000)


def case_result_that_goes_nowhere():
    train_beside(load_batch)


@torch.no_grad()
def measure_rank(model):
    return (
        torch.linalg.svdvals(model[0].weight).sum().item() + torch.linalg.svdvals(model[2].weight)[0].item()
    )


def case_costly_metric():
    train_beside(measure_rank)


class Trainer:
    def __init__(self):
        self.model, self.examples, self.history = even_mlp(), batch(128, 256), []
        self.optimizer = sgd(self.model)

    def learn(self):
        return functional.cross_entropy(self.model(self.examples[0]), self.examples[1])

    def summarise(self, rounds):
        self.history.append(spin(rounds))

    def run(self, rounds):
        for _ in range(14):
            update(self.optimizer, self.learn())
            self.summarise(rounds)


def case_chore_of_a_trainer():
    Trainer().run(200_000)


def log_metrics():
    """Named as a chore, and standing after the model, though it makes the next batch."""
    spin(200_000)
    return batch(128, 256)


def case_result_that_feeds_the_next_step():
    model, (inputs, labels) = even_mlp(), batch(128, 256)
    optimizer = sgd(model)
    for _ in range(14):
        update(optimizer, functional.cross_entropy(model(inputs), labels))
        inputs, labels = log_metrics()


class Checked(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        spin(10_000)
        return operator(*arguments, **(keywords or {}))


def call_checked(model, inputs):
    with Checked():
        return model(inputs)


def case_python_in_operators():
    model = even_mlp()
    fit(lambda inputs: call_checked(model, inputs), [batch(128, 256)] * 40, sgd(model))


def case_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        fit(mlp(*[32] * 12, 10), [batch(16, 32)] * 40)


def case_backbone_that_is_not_frozen():
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    fit(model, [batch(128, 512)] * 10, sgd(model[1]))


def case_backbone_of_a_second_stage():
    fit(mlp(32, 10), [batch(8, 32)] * 40)
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    fit(model, [batch(128, 512)] * 16, sgd(model[1]))


def case_backbone_that_is_trained_no_more():
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    fit(model, [batch(128, 512)] * 10)
    fit(model, [batch(128, 512)] * 30, sgd(model[1]))


def case_backbone_that_is_trained_only_later():
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    fit(model, [batch(128, 512)] * 24, sgd(model[1]))
    fit(model, [batch(128, 512)] * 8)


def case_predictions_with_their_graphs():
    model, inputs = even_mlp(), torch.randn(256, 256)
    fit(model, [batch(256, 256)] * 10)
    model.eval()
    scores = []
    for _ in range(60):
        scores.append(model(inputs).sigmoid())


def write_out():
    time.sleep(0.02)


def case_waiting_in_prediction():
    model, inputs = even_mlp(), torch.randn(128, 256)
    fit(model, [batch(128, 256)] * 10)
    with torch.no_grad():
        for _ in range(30):
            model.eval()(inputs)
            write_out()


@torch.no_grad()
def choose_examples(model, pool):
    for _ in range(2):
        model.eval()(pool[0])
        spin(400_000)
    model.train()
    return pool


def case_choosing_the_next_examples():
    model, examples = even_mlp(), batch(128, 256)
    optimizer = sgd(model)
    for step in range(40):
        if step % 5 == 4:
            examples = choose_examples(model, examples)
        update(optimizer, functional.cross_entropy(model(examples[0]), examples[1]))


def case_float64():
    inputs = torch.from_numpy(np.random.default_rng(0).random((256, 512)))
    fit(mlp(*[512] * 5, 10).double(), [(inputs, torch.zeros(256, dtype=torch.long))] * 8)


@torch.no_grad()
def case_no_cache():
    model, tokens = (
        nn.Sequential(nn.Embedding(10, 384), mlp(*[384] * 5, 10)),
        torch.zeros(4, 2, dtype=torch.long),
    )
    for _ in range(80):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)


@torch.no_grad()
def case_no_cache_after_a_long_prompt():
    model = nn.Sequential(nn.Embedding(10, 384), mlp(*[384] * 5, 10))
    for _ in range(4):
        tokens = torch.zeros(1, 300, dtype=torch.long)
        for _ in range(8):
            tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)


class Summing(nn.Linear):
    def forward(self, inputs):
        moments = super().forward(inputs).view(64, 64, -1)
        return sum(moments[moment].tanh() for moment in range(64))


def case_slices_in_a_loop():
    fit(Summing(4, 256), [(torch.ones(4096, 4), torch.zeros(64, dtype=torch.long))] * 8)


def case_mostly_ignored_targets():
    inputs, labels = batch(512, 64, classes=4000)
    fit(mlp(64, 64, 4000), [(inputs, labels.masked_fill(torch.arange(512) % 8 > 0, -100))] * 8)


def case_parametrized_inference():
    model, inputs = even_mlp(), torch.randn(32, 256)
    for layer in model[:-1:2]:
        nn.utils.parametrizations.orthogonal(layer)
    with torch.no_grad():
        for _ in range(8):
            model(inputs)


def case_inference_with_gradients():
    model, inputs = mlp(*[64] * 14), torch.randn(12_000, 64)
    for _ in range(6):
        model(inputs).argmax(1)


def case_slices_of_arrays():
    model, inputs, previews = even_mlp(), torch.randn(256, 256), []
    with torch.no_grad():
        for step in range(80):
            recording = np.full(500_000, step)
            model(inputs)
            previews.append(recording[:10])


def answer(model, lock, rows):
    with lock, torch.no_grad():
        model(torch.ones(rows, 256))


def case_requests_behind_a_lock():
    model, lock = even_mlp(), threading.Lock()

    def serve():
        for request in range(30):
            answer(model, lock, 4096 if request % 10 == 9 else 256)
            time.sleep(0.001)

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        time.sleep(0.05)  # a bystander, and not who holds the lock


def case_dense_table():
    model = nn.Sequential(nn.Embedding(100_000, 32), mlp(32, 32, 10))
    fit(model, [(torch.arange(256), torch.zeros(256, dtype=torch.long))] * 8)
