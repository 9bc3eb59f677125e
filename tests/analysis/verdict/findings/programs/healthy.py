"""Programs with nothing to fix, each of which looks a little like one with a problem."""

import functools
import queue
import socket
import threading
import time
from collections import deque

import torch
from parts import batch, even_mlp, fit, mlp, sgd, update
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, width=128):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        block = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens))).flatten(0, 1)


def train_language_model(vocabulary):
    model, tokens = LanguageModel(vocabulary), torch.randint(vocabulary, (8, 32))
    fit(model, [(tokens, tokens.flatten())] * 7, torch.optim.AdamW(model.parameters()))


def case_transformer():
    train_language_model(200)


def case_big_vocabulary():
    train_language_model(4000)


def case_wide_first_layer():
    fit(mlp(3072, 256, 128, 64, 32, 10), [batch(128, 3072)] * 8)


def case_two_layers():
    fit(mlp(1024, 512, 10), [batch(128, 1024)] * 8)


def case_one_hidden_layer_does_the_work():
    fit(mlp(32, 768, 768, 10), [batch(128, 32)] * 8)


def case_small_convolutions():
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    fit(model, [batch(16, 1, 28, 28)] * 20)


def case_inference():
    model, inputs = even_mlp().eval(), torch.randn(256, 256)
    predictions = []
    with torch.no_grad():
        for _ in range(30):
            predictions.append(model(inputs).argmax(1))


def case_accumulation():
    model = even_mlp()
    optimizer = sgd(model)
    for number in range(40):
        inputs, labels = batch(128, 256)
        functional.cross_entropy(model(inputs), labels).backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


def case_filling_cache():
    cache = {}
    fit(even_mlp(), (cache.setdefault(number % 20, batch(128, 256)) for number in range(30)))


def case_unfilled_lru_cache():
    cached = functools.lru_cache(500)(lambda number: batch(128, 256))
    fit(even_mlp(), (cached(number) for number in range(24)))


def keep_recent(recent):
    model = even_mlp()
    optimizer = sgd(model)
    for _ in range(24):
        inputs, labels = batch(128, 256)
        update(optimizer, functional.cross_entropy(model(inputs), labels))
        recent.append(inputs)


def case_full_queue():
    keep_recent(deque(maxlen=8))


def case_unfilled_queue():
    keep_recent(deque(maxlen=200))


class ReplayBuffer:
    def __init__(self, capacity):
        self.capacity, self.items = capacity, []

    def append(self, item):
        self.items.append(item)
        del self.items[: -self.capacity]


def case_unfilled_replay_buffer():
    keep_recent(ReplayBuffer(100))


def case_unfilled_list_that_is_trimmed():
    model, recent, data = even_mlp(), [], batch(128, 256)
    optimizer = sgd(model)
    for _ in range(16):
        update(optimizer, functional.cross_entropy(model(data[0]), data[1]))
        recent.append(data[0] + 1)
        if len(recent) > 100:
            recent.pop(0)


def case_ignored_targets_of_a_cheap_last_layer():
    """Every layer's output is as large as the scores."""
    inputs, labels = batch(256, 256, classes=256)
    fit(mlp(*[256] * 10), [(inputs, labels.masked_fill(torch.arange(256) % 8 > 0, -100))] * 8)


def case_parametrized_training():
    model = even_mlp()
    for layer in model[:-1:2]:
        nn.utils.parametrizations.weight_norm(layer)
    fit(model, [batch(512, 256)] * 8)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.keys = even_mlp(), torch.zeros(0, 256)

    def forward(self, x):
        self.keys = torch.cat([self.keys, x])
        return self.body(x)


def case_key_value_cache():
    model, inputs = Generator(), torch.randn(128, 256)
    with torch.no_grad():
        for _ in range(20):
            model(inputs)


class Batches(Dataset):
    def __init__(self):
        self.inputs, self.labels = batch(256, 256)
        self.cache = {}

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.cache.setdefault(index, (self.inputs + index, self.labels))


def case_fast_loader_that_caches():
    fit(even_mlp(), DataLoader(Batches(), batch_size=None))


def case_validation_between_epochs():
    model, data = even_mlp(), [batch(128, 256) for _ in range(8)]
    optimizer = sgd(model)
    for _ in range(4):
        outputs = []
        for inputs, labels in data:
            update(optimizer, functional.cross_entropy(model(inputs), labels))
            outputs.append(inputs.clone())
        with torch.no_grad():
            sum(model(inputs).mean() for inputs, _ in data).item()


def case_losses_kept_after_backward():
    model, losses, total = even_mlp(), [], 0
    optimizer = sgd(model)
    for number in range(24):
        inputs, labels = batch(64 + 8 * number, 256)
        loss = functional.cross_entropy(model(inputs), labels)
        update(optimizer, loss)
        losses.append(loss)
        total += loss


def case_one_slow_batch():
    def batches():
        data = batch(128, 256)
        for number in range(20):
            time.sleep(0.5 * (number == 12))
            yield data

    fit(even_mlp(), batches())


def case_functional_trunk():
    weights, head = [torch.randn(384, 384, requires_grad=True) for _ in range(3)], nn.Linear(384, 10)
    optimizer, (inputs, labels) = torch.optim.SGD([*weights, *head.parameters()], 0.01), batch(256, 384)

    def trunk(x):
        for weight in weights:
            x = torch.tanh(x @ weight)
        return x

    for _ in range(12):
        features = trunk(inputs)
        update(optimizer, functional.cross_entropy(head(features), labels))


def case_history_of_lbfgs():
    model, (inputs, labels) = mlp(64, 128, 128, 10), batch(256, 64)
    optimizer = torch.optim.LBFGS(
        model.parameters(), lr=0.1, max_iter=8, tolerance_change=0, tolerance_grad=0
    )

    def closure():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    for _ in range(12):
        optimizer.step(closure)


class Ring:
    def __init__(self, size):
        self.size, self.items, self.next = size, [], 0

    def append(self, item):
        if len(self.items) < self.size:
            self.items.append(item)
        else:
            self.items[self.next] = item
        self.next = (self.next + 1) % self.size


class Window:
    items = ()

    def append(self, item):
        self.items = [*self.items, item][-100:]


def case_unfilled_ring():
    keep_recent(Ring(100))


def case_unfilled_window():
    keep_recent(Window())


def keep_arrays(kept, make):
    model, (inputs, labels), array = even_mlp(), batch(128, 256), torch.randn(24, 128, 256).numpy().copy()
    optimizer, numbers = sgd(model), []
    for number in range(24):
        update(optimizer, functional.cross_entropy(model(inputs), labels))
        kept.append(torch.from_numpy(make(array[number])))
        numbers.append(labels[0])


def case_views_of_one_array():
    keep_arrays([], lambda rows: rows)


def case_full_queue_of_arrays():
    keep_arrays(deque(maxlen=4), lambda rows: rows + 1)


def case_attention_of_the_one_block():
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 32), block, nn.Flatten(0, 1), nn.Linear(32, 50))
    tokens = torch.randint(50, (1, 512))
    fit(model, [(tokens, tokens.flatten())] * 7)


def case_server_with_few_requests():
    model, requests = even_mlp().eval(), queue.Queue()
    listener = socket.create_server(("127.0.0.1", 0))

    def client():
        with socket.create_connection(listener.getsockname()) as connection:
            for _ in range(12):
                time.sleep(0.03)
                connection.send(b"?")

    def handler():
        with listener, listener.accept()[0] as connection:
            while connection.recv(1):
                requests.put(torch.randn(8, 256))

    for target in (client, handler):
        threading.Thread(target=target).start()
    with torch.no_grad():
        for _ in range(12):
            model(requests.get())


def case_large_vocabulary():
    model = nn.Sequential(mlp(*[256] * 5), nn.Linear(256, 8000))
    fit(model, [batch(128, 256)] * 8)


def case_backbone_that_is_frozen_later():
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    fit(model, [batch(128, 512)] * 20)
    model[0].requires_grad_(False)
    fit(model, [batch(128, 512)] * 12, sgd(model[1]))


def case_backbone_that_is_updated_by_hand():
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    optimizer, examples = sgd(model[1]), batch(128, 512)
    for _ in range(20):
        fit(model, [examples], optimizer)
        with torch.no_grad():
            for weight in model[0].parameters():
                weight.sub_(weight.grad, alpha=0.01)
                weight.grad = None


def case_backbone_with_a_rare_optimizer():
    model = nn.Sequential(mlp(*[512] * 5), nn.Linear(512, 10))
    often, rarely = sgd(model[1]), sgd(model[0])
    for _ in range(3):
        fit(model, [batch(128, 512)] * 12, often)
        rarely.step()


def case_detached_predictions():
    model, inputs, kept = mlp(256, 256, 256, 512), torch.randn(256, 256), []
    fit(model, [batch(256, 256)] * 10)
    model.eval()
    for _ in range(60):
        kept.append(model(inputs).detach())


def case_optimizing_an_input():
    model, (inputs, labels) = mlp(*[512] * 5, 10), batch(128, 512)
    fit(model, [(inputs, labels)] * 4)
    model.eval().requires_grad_(False)
    fit(model, [(inputs.requires_grad_(), labels)] * 20, torch.optim.SGD([inputs], 0.01))
