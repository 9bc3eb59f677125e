"""Profile imperative array operators while checking each of them against NumPy."""

import argparse
import io
import operator
import pickle

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opscope import profiler

random = np.random.default_rng(0)


def pair(*shape: int, dtype: str = "float32") -> tuple[np.ndarray, torch.Tensor]:
    """The same values twice. None is near zero, so they can divide."""
    array = random.uniform(1, 10, shape).astype(dtype)
    return array, torch.tensor(array)


def any_shape() -> list[int]:
    return random.integers(1, 8, random.integers(1, 5)).tolist()


def check_slice() -> None:
    array, tensor = pair(10, 4)
    assert_array_equal(tensor[3:8], array[3:8])
    array[3:8], tensor[3:8] = pair(5, 4)
    assert_array_equal(tensor, array)


def check_broadcast() -> None:
    for _ in range(1000):
        shape = any_shape()
        array, tensor = pair(*(size if random.random() < 0.5 else 1 for size in shape))
        assert_array_equal(torch.broadcast_to(tensor, shape), np.broadcast_to(array, shape))


def check_elementwise() -> None:
    for dtype in ("float32", "float64", "float16", "uint8", "int32"):
        shape = any_shape()
        (a, x), (b, y) = pair(*shape, dtype=dtype), pair(*shape, dtype=dtype)
        for apply in (operator.add, operator.sub, operator.mul, operator.truediv):
            assert_allclose(apply(x, y), apply(a, b), rtol=2e-3 if dtype == "float16" else 1e-6)


def check_pickle() -> None:
    array, tensor = pair(*any_shape())
    assert_array_equal(pickle.loads(pickle.dumps(tensor)), array)


def check_save_and_load() -> None:
    arrays, tensors = zip(*(pair(*any_shape()) for _ in range(10)), strict=True)
    file = io.BytesIO()
    torch.save(tensors, file)
    file.seek(0)
    for loaded, array in zip(torch.load(file), arrays, strict=True):
        assert_array_equal(loaded, array)


def check_copy() -> None:
    array, tensor = pair(10, 10)
    copy = tensor.clone()
    tensor.zero_()
    assert_array_equal(copy, array)


def check_negate() -> None:
    array, tensor = pair(2, 3, 4)
    assert_array_equal(-tensor, -array)


def check_scalar() -> None:
    array, tensor = pair(10, 10)
    assert_allclose(30 - tensor / 2 * 3 + 1, 30 - array / 2 * 3 + 1, rtol=1e-6)


def check_clip() -> None:
    array, tensor = pair(100)
    assert_array_equal(tensor.clamp(3, 7), array.clip(3, 7))


def check_dot() -> None:
    (a, x), (b, y) = pair(3, 4), pair(4, 5)
    assert_allclose(x @ y, a @ b, rtol=1e-5)


def check_pick() -> None:
    (array, tensor), columns = pair(100, 20), random.integers(20, size=(100, 1))
    assert_array_equal(tensor.gather(1, torch.tensor(columns)), np.take_along_axis(array, columns, 1))


def check_one_hot() -> None:
    labels = random.integers(20, size=100)
    assert_array_equal(torch.nn.functional.one_hot(torch.tensor(labels), 20), np.eye(20)[labels])


def check_fill() -> None:
    (array, tensor), columns = pair(100, 20), random.integers(20, size=(100, 1))
    np.put_along_axis(array, columns, -1, 1)
    assert_array_equal(tensor.scatter_(1, torch.tensor(columns), -1), array)


def check_reduce() -> None:
    for reduce, reference in ((torch.sum, np.sum), (torch.amax, np.max), (torch.amin, np.min)):
        for _ in range(200):
            array, tensor = pair(*any_shape())
            axes = tuple(axis for axis in range(array.ndim) if random.random() < 0.5) or (0,)
            assert_allclose(reduce(tensor, axes), reference(array, axes), rtol=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile_filename", default="profile_ndarray.json")
    args = parser.parse_args()
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    domain = profiler.Domain("checks")

    profiler.set_config(profile_imperative=True, filename=args.profile_filename)
    profiler.set_state("run")
    for check in checks:
        with domain.new_task(check.__name__):
            check()
    profiler.set_state("stop")
    profiler.dump()
    print(f"{len(checks)} checks agree with NumPy. The trace is {args.profile_filename}")


if __name__ == "__main__":
    main()
