"""Programs with one thing that slows them."""

import gc
import os
import queue
import threading
import time

import torch
from parts import batch, even_mlp, fit, mlp, sgd, spin, update
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, default_collate


def small_mlp():
    return mlp(32, 32, 10)


class Examples(Dataset):
    def __init__(self, prepare):
        self.prepare = prepare

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.prepare()
        return torch.randn(32), index % 10


def decode():
    return sum([number * number % 7 for number in range(60_000)])


def download():
    time.sleep(0.025)


def pad_and_stack(examples):
    total = 0
    for number in range(300_000):
        total += number
    return default_collate(examples)


def case_python_in_the_dataset():
    fit(small_mlp(), DataLoader(Examples(decode), batch_size=4))


def case_waiting_in_the_dataset():
    fit(small_mlp(), DataLoader(Examples(download), batch_size=4))


def case_waiting_in_workers():
    fit(small_mlp(), DataLoader(Examples(download), batch_size=2, num_workers=2))


def case_collate():
    fit(small_mlp(), DataLoader(Examples(int), batch_size=4, collate_fn=pad_and_stack))


def synthesise():
    values = [number * number % 7 for number in range(300_000)]
    return torch.tensor(values[:256], dtype=torch.float).view(8, 32), torch.zeros(8, dtype=torch.long)


def case_plain_function():
    model = small_mlp()
    optimizer = sgd(model)
    for _ in range(10):
        inputs, labels = synthesise()
        update(optimizer, functional.cross_entropy(model(inputs), labels))


def stream():
    for _ in range(10):
        time.sleep(0.04)
        yield batch(8, 32)


def case_generator():
    fit(small_mlp(), stream())


def case_producer_thread():
    ready = queue.Queue(2)

    def produce():
        for item in stream():
            ready.put(item)

    threading.Thread(target=produce).start()
    fit(small_mlp(), (ready.get() for _ in range(10)))


def per_example_loss(logits, labels):
    total = 0
    for row, label in zip(logits, labels.tolist(), strict=True):
        total = total + row.exp().sum().log() - row[label]
    return total / len(labels)


def case_loop_over_examples():
    model, (inputs, labels) = small_mlp(), batch(128, 32)
    optimizer = sgd(model)
    for _ in range(12):
        update(optimizer, per_example_loss(model(inputs), labels))


def unroll(state, weight):
    for _ in range(300):
        state = torch.tanh(state @ weight) + 0.1
    return state


def case_loop_before_the_model():
    head, weight, (inputs, labels) = nn.Linear(8, 10), torch.randn(8, 8, requires_grad=True), batch(4, 8)
    optimizer = torch.optim.SGD([weight, *head.parameters()], 0.01)
    for _ in range(12):
        state = unroll(inputs, weight)
        update(optimizer, functional.cross_entropy(head(state), labels))


def recur(cell, sequence):
    state = None
    for inputs in sequence.unbind(1):
        state = cell(inputs, state)
    return state


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 10)

    def forward(self, sequence):
        return recur(self.cell, sequence)


def case_short_loop_over_a_cell():
    fit(Reader(), [batch(4, length, 8) for length in range(4, 24)] * 3)


def case_loop_over_a_cell():
    cell = nn.GRUCell(8, 10)
    fit(lambda sequence: recur(cell, sequence), [batch(4, 100, 8)] * 10, sgd(cell))


def clip_each(model):
    for parameter in model.parameters():
        gradient = parameter.grad.view(-1)
        for index in range(len(gradient)):
            gradient[index].clamp_(-1, 1)


def case_loop_in_place():
    model, (inputs, labels) = small_mlp(), batch(8, 32)
    optimizer = sgd(model)
    for _ in range(40):
        functional.cross_entropy(model(inputs), labels).backward()
        clip_each(model)
        optimizer.step()


class RowByRow(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        for index in range(len(gradient)):
            gradient[index].clamp_(-1, 1)
        return gradient


def case_loop_in_backward():
    model = small_mlp()
    fit(lambda inputs: RowByRow.apply(model(inputs)), [batch(1000, 32)] * 40, sgd(model))


def decay_rows(weight):
    for row in weight:
        row.mul_(0.99).add_(0.01)


def case_loop_that_opens_the_step():
    model, table, (inputs, labels) = small_mlp(), torch.ones(1500, 4), batch(8, 32)
    optimizer = sgd(model)
    for _ in range(12):
        decay_rows(table)
        update(optimizer, functional.cross_entropy(model(inputs), labels))


def penalise_each(model, inputs):
    total = 0
    for row in inputs:
        row = row[None].requires_grad_()
        (gradient,) = torch.autograd.grad(model(row).sum(), row, create_graph=True)
        total = total + gradient.square().sum()
    return total


def case_loop_in_some_steps():
    model, (inputs, labels) = small_mlp(), batch(48, 32)
    optimizer = sgd(model)
    for step in range(40):
        loss = functional.cross_entropy(model(inputs), labels)
        update(optimizer, loss + penalise_each(model, inputs) if step % 5 == 4 else loss)


@torch.no_grad()
def score_each(model, rows):
    return [model(row).argmax().item() for row in rows]


def case_loop_over_calls():
    score_each(small_mlp(), torch.randn(2000, 32))


def case_loop_without_steps():
    for _ in range(30):
        unroll(torch.randn(4, 8), torch.randn(8, 8))


def case_wide_middle_layer():
    fit(mlp(64, 64, 64, 1536, 1536, 64, 10), [batch(128, 64)] * 7)


class SlowNorm(nn.Module):
    def forward(self, x):
        spin(400_000)
        return x


def case_python_in_a_layer():
    model = nn.Sequential()
    model.stem, model.block = nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32), SlowNorm(), nn.ReLU())
    model.head = nn.Linear(32, 10)
    fit(model, [batch(8, 32)] * 8)


def case_large_first_kernel():
    convolutions = [nn.Conv2d(8, 8, 21, padding=10), *(nn.Conv2d(8, 8, 1) for _ in range(5))]
    fit(
        nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        [batch(8, 8, 32, 32, classes=8)] * 7,
    )


def tidy_up():
    gc.collect()


def case_collecting_every_step():
    model, (inputs, labels) = even_mlp(), batch(32, 256)
    optimizer = sgd(model)
    for _ in range(7):
        tidy_up()
        update(optimizer, functional.cross_entropy(model(inputs), labels))


def case_too_many_threads():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    torch.set_num_threads(8)
    fit(even_mlp(), [batch(512, 256)] * 12)
    os.sched_setaffinity(0, allowed)


def predict(model, inputs):
    return model(inputs)


def case_new_shape_every_step():
    model, compiled = small_mlp(), torch.compile(predict, backend="eager", dynamic=False)
    fit(lambda inputs: compiled(model, inputs), [batch(8 + size, 32) for size in range(7)], sgd(model))


def case_tiny_model():
    model = mlp(8, 16, 16, 10)
    fit(model, (batch(4, 8) for _ in range(300)), torch.optim.Adam(model.parameters()))


@torch.no_grad()
def case_one_example_in_each_call():
    model = mlp(*[32] * 40, 10)
    for example in torch.randn(600, 1, 32):
        model(example)
