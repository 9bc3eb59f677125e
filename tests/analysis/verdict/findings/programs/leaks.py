"""Programs whose memory grows. The line that keeps the tensors ends with `# keeps:` and its cases."""

from collections import defaultdict, deque

import torch
from parts import batch, even_mlp, mlp, sgd, spin, update
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

OUTPUTS = []


def steps(model, count=20):
    optimizer, (inputs, labels) = sgd(model), batch(128, 256)
    for _ in range(count):
        update(optimizer, functional.cross_entropy(model(inputs), labels))
        yield inputs


def case_list_of_graphs():
    model, losses, history = even_mlp(), [], []
    for inputs in steps(model):
        loss = model(inputs).mean()
        losses.append(loss.detach())
        history.append(loss)  # keeps: list_of_graphs


def case_first_stage():
    model, previews = even_mlp(), []
    for inputs in steps(model, 40):
        previews.append((inputs + 1)[0])  # keeps: first_stage
    optimizer, (inputs, labels) = torch.optim.Adagrad(model.parameters()), batch(128, 256)
    for _ in range(40):
        update(optimizer, functional.cross_entropy(model(inputs), labels))


def remember(tensor):
    OUTPUTS.append(tensor)  # keeps: global_list


def case_global_list():
    for inputs in steps(even_mlp()):
        remember(inputs * 2)
    OUTPUTS.clear()


class Tracker:
    __slots__ = ("records",)

    def __init__(self):
        self.records = []

    def log(self, step, value):
        self.records.append({"step": step, "value": value})  # keeps: attribute


def case_attribute():
    model, tracker = even_mlp(), Tracker()
    for step, inputs in enumerate(steps(model)):
        tracker.log(step, model(inputs))


def case_dictionary():
    seen = {}
    for step, inputs in enumerate(steps(even_mlp())):
        doubled = inputs * 2
        seen[step] = doubled[:1]  # keeps: dictionary


def case_lists_by_name():
    model, metrics = even_mlp(), defaultdict(list)
    for inputs in steps(model):
        metrics["loss"].append(model(inputs).mean())  # keeps: lists_by_name
        metrics["norm"].append(inputs.norm())


def case_running_total():
    model, total_loss = even_mlp(), 0
    for inputs in steps(model):
        loss = model(inputs).mean()
        total_loss += loss  # keeps: running_total


def watch(layer):
    activations = []

    def hook(module, inputs, output):
        activations.append(output.detach())  # keeps: hook

    layer.register_forward_hook(hook)


def case_hook():
    model = even_mlp()
    watch(model[2])
    for _ in steps(model):
        pass


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = []

    def forward(self, x):
        self.memory.append(x.detach())  # keeps: inside_a_layer
        return x


def case_inside_a_layer():
    model = nn.Sequential()
    model.body, model.tap, model.head = mlp(256, 256, 256), Remembering(), mlp(256, 256, 10)
    for _ in steps(model):
        pass


def case_now_and_then():
    model, snapshots = even_mlp(), []
    for step, _ in enumerate(steps(model, 52)):
        if step % 5 == 0:
            state = {name: value.clone() for name, value in model.state_dict().items()}
            snapshots.append(state)  # keeps: now_and_then


def case_beside_a_queue():
    recent, kept = deque(maxlen=6), []
    for inputs in steps(even_mlp(), 30):
        recent.append(inputs.repeat(8, 1))
        kept.append(inputs + 1)  # keeps: beside_a_queue


def case_quick_inference():
    model, results = mlp(64, 64).eval(), []
    inputs = torch.randn(128, 64)
    with torch.no_grad():
        for _ in range(40):
            results.append(model(inputs))  # keeps: quick_inference


class Bank:
    def __init__(self):
        self.features, self.max_len = torch.zeros(0, 256), 512

    def add(self, features):
        self.features = torch.cat([self.features, features])  # keeps: joined


def case_joined():
    bank = Bank()
    for inputs in steps(even_mlp()):
        bank.add(inputs)


def case_from_halfway():
    kept = []
    for step, inputs in enumerate(steps(even_mlp(), 80)):
        if step >= 40:
            kept.append(inputs + 1)  # keeps: from_halfway


def case_as_arrays():
    model, predictions = even_mlp(), []
    for inputs in steps(model):
        predictions.append({"hidden": model[0](inputs).detach().numpy()})  # keeps: as_arrays


def case_late_after_a_cache():
    model, cache, kept = mlp(256, 16, 10), [], []
    for step, inputs in enumerate(steps(model, 80)):
        if step < 56:
            cache.append(inputs - 1)
        else:
            kept.append(inputs + 1)  # keeps: late_after_a_cache


def case_beside_a_filling_queue():
    recent, kept = deque(maxlen=500), []
    for inputs in steps(even_mlp()):
        recent.append(inputs.repeat(4, 1))
        kept.append(inputs + 1)  # keeps: beside_a_filling_queue


def case_from_numpy():
    seen, labels = [], []
    for inputs in steps(even_mlp()):
        labels.append(inputs.argmax())
        seen.append(torch.from_numpy(inputs.numpy() + 1))  # keeps: from_numpy


def case_among_many_objects():
    vocabulary = [[[word] for word in range(300)] for _ in range(300)]  # makes each search slow
    seen = []
    for inputs in steps(even_mlp()):
        seen.append(torch.from_numpy(inputs.numpy() + len(vocabulary)))  # keeps: among_many_objects


def case_from_workers():
    model, log = even_mlp(), {"batches": []}
    optimizer = sgd(model)
    for inputs, labels in DataLoader(
        [batch(128, 256)] * 20, batch_size=None, num_workers=1, collate_fn=copied
    ):
        update(optimizer, functional.cross_entropy(model(inputs), labels))
        log["batches"].append((inputs, labels))  # keeps: from_workers
        spin(1_000_000)  # or passing the batches would be a finding too


def copied(tensors):
    return [tensor.clone() for tensor in tensors]


class Monitor:
    def __init__(self, weight):
        self.gradients, self.max_size = [], 1000
        weight.register_hook(self.on_gradient)

    def on_gradient(self, gradient):
        self.gradients.append(gradient.clone())  # keeps: gradient_hook


def case_gradient_hook():
    model = even_mlp()
    Monitor(model[0].weight)
    for _ in steps(model):
        pass


def track(tensor, tracked=[]):  # noqa: B006
    tracked.append(tensor)  # keeps: default_argument


def case_default_argument():
    for inputs in steps(even_mlp()):
        track(inputs + 1)


def case_items_across_steps():
    model, results = even_mlp(), {}
    for number in range(20):
        inputs = torch.randn(128, 256)
        results[f"request {number}"] = model(inputs).repeat(1, 8).softmax(1)  # keeps: items_across_steps
