"""The trainer learns, resumes and profiles itself, on every kind of dataset."""

import gzip
import json
import pickle
import pstats
import re

import numpy as np
import pytest
from run_example import example, on_two_ranks

pytestmark = pytest.mark.long

pytest.importorskip("torchvision")

SMALL = ["--model", "resnet18_v1", "--image-size", 8, "--batch-size", 8, "-j", 0, "--lr", 0.003]
ONE_BATCH = [*SMALL, "--epochs", 1, "--num-batch", 1, "--save-frequency", 0]


def train(folder, *options, **keywords):
    return example("image_classification", *options, cwd=folder, **keywords)


def logged(done, what):
    return {
        int(epoch): float(value)
        for epoch, value in re.findall(rf"Epoch (\d+)\] {what}([\d.e-]+)", done.stderr)
    }


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    from PIL import Image

    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir()
        for number in range(17):
            pixels = random.integers(128, size=(12, 16, 3), dtype=np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(folder / name / f"{number}.jpg")
    return folder


def test_it_learns_and_resumes_in_another_mode(tmp_path, photos):
    options = [*SMALL, "--dataset", photos, "--lr-steps", "4,5", "--log-interval", 5, "--prefix", "saved"]
    first = train(tmp_path, *options, "--mode", "symbolic", "--epochs", 5, "--save-frequency", 5)
    assert logged(first, "validation: accuracy=")[4] > 0.8
    assert logged(first, "learning rate: ") == pytest.approx({0: 3e-3, 1: 3e-3, 2: 3e-3, 3: 3e-3, 4: 3e-4})
    _, *later = logged(first, "time cost: ").values()
    assert float(first.stdout.removeprefix("Average epoch time: ")) == pytest.approx(np.mean(later), abs=1e-5)
    assert re.search(
        r"Epoch\[0\] Batch \[4\]\tSpeed: \S+ samples/sec\taccuracy=\S+, top_k_accuracy_5=", first.stderr
    )
    assert "[Epoch 3] validation" in (tmp_path / "image-classification.log").read_text()

    (checkpoint,) = tmp_path.glob("saved/resnet18_v1_4_acc_*.pt")
    second = train(tmp_path, *options, "--epochs", 6, "--resume", checkpoint, "--save-frequency", 0)
    assert logged(second, "learning rate: ") == pytest.approx({5: 3e-5})
    assert logged(second, "validation: accuracy=")[5] > 0.8


def test_both_profilers(tmp_path):
    printed = train(tmp_path, *ONE_BATCH, "--num-batch", 2, "--builtin-profiler", 1, "--profile").stdout
    assert re.search(r"^aten::convolution_backward +40 ", printed, re.MULTILINE)  # resnet18 has 20
    assert json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert re.search(r"Allocated.*\n(.*\n)*Trainer\.train .*iB", printed)
    calls = pstats.Stats(str(tmp_path / "image-classifier-resnet18_v1-imperative.prof")).stats
    updates = [
        row[0] for (file, _, name), row in calls.items() if "examples" in file and name.endswith("update")
    ]
    assert updates == [3]  # two batches of training and one of validation


def test_ddp(tmp_path):
    options = [*ONE_BATCH, "--kvstore", "dist_sync", "--builtin-profiler", 1]
    done = on_two_ranks("image_classification", *options, cwd=tmp_path)
    assert done.stderr.count("[Epoch 0] validation") == done.stdout.count("Profile Statistics") == 1
    assert all("all_reduce" in (tmp_path / f"rank{rank}_profile.json").read_text() for rank in (0, 1))


@pytest.mark.parametrize("layout", ["mnist", "cifar10 binary", "CIFAR-10 python"])
def test_the_files_of_mnist_and_cifar(tmp_path, layout):
    folder = tmp_path / "data/nested"
    folder.mkdir(parents=True)
    labels = np.arange(10, dtype=np.uint8)
    pixels = np.random.default_rng(0).integers(256, size=(10, 3072), dtype=np.uint8)
    for mnist, cifar in (("train", "data_batch_1"), ("t10k", "test_batch")):
        if layout == "mnist":
            images = np.array([2051, 10, 28, 28], ">i4").tobytes() + pixels[:, :784].tobytes()
            (folder / f"{mnist}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
            (folder / f"{mnist}-labels-idx1-ubyte").write_bytes(
                np.array([2049, 10], ">i4").tobytes() + bytes(labels)
            )
        elif layout.endswith("binary"):
            np.column_stack([labels, pixels]).tofile(folder / f"{cifar}.bin")
        else:
            (folder / cifar).write_bytes(pickle.dumps({"labels": labels.tolist(), "data": pixels}))
    done = train(tmp_path, *ONE_BATCH, "--dataset", layout.split()[0])
    assert list(logged(done, "validation: accuracy=")) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "resnet19"], "Did you mean 'resnet18'"),
        (["--dataset", "cifar10"], "--data-dir"),
        (["--kvstore", "dist_sync"], "torchrun"),
        (["--gpus", "99"], "no GPU 99"),
        (["--resume", "gone.pt"], "no checkpoint"),
    ],
)
def test_mistakes_get_a_message(tmp_path, options, message):
    done = train(tmp_path, *ONE_BATCH, *options, check=False)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
