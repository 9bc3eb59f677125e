"""From a config file to the cases that it asks for. Every mistake is found here, before any work."""

import glob
import importlib.util
import itertools
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opscope.bench.case import ONNX_RUNTIME, Case, Network
from opscope.bench.config_file import read_config
from opscope.bench.images import image_files
from opscope.bench.networks import INSTALL, find_network, find_path
from opscope.bench.onnx_file import read_inputs
from opscope.bench.settings import read_settings
from opscope.errors import OpscopeError, notice
from opscope.units import printable

MOST_CASES = 1000
_MOST_PROBLEMS = 10
_GPU_DRIVERS = ("/dev/nvidia*", "/dev/kfd", "/dev/dxg")
_SEES_GPU = {
    "torch": "import torch; raise SystemExit(not torch.cuda.is_available())",
    "onnxruntime": "import onnxruntime as o; "
    "raise SystemExit('CUDAExecutionProvider' not in o.get_available_providers())",
}


class Plan(NamedTuple):
    cases: dict[str, Case]  # by a name that can be a file's
    out_dir: Path


def make_plan(config: Path) -> Plan:
    problems: list[str] = []
    settings = read_settings(read_config(config), problems)
    settings.pop("test", None)
    out_dir = Path(os.path.expanduser((settings.pop("out_dir", None) or ["out"])[0]))
    if (count := math.prod(len(values) or 1 for values in settings.values())) > MOST_CASES:
        raise OpscopeError(f"{config} asks for {count:,} cases, and the limit is {MOST_CASES:,}. Sweep less.")
    if "network" not in settings:
        problems.append('network is missing. Add one, as in "network": "resnet-50".')
    folders = [Path.cwd(), config.resolve().parent]
    if "data" in settings:
        settings["data"] = list(_image_folders(settings["data"], folders, problems))
    cases: list[Case] = []
    for name in settings.pop("network", []):
        try:
            cases += _cases_of(find_network(name, folders), {k: v for k, v in settings.items() if v})
        except (OpscopeError, OSError) as error:
            problems.append(str(error))
    problems += _missing_from_machine(cases, "gpu" in settings.get("dev", ()))
    if problems:
        lines = list(map(printable, dict.fromkeys(problems)))[:_MOST_PROBLEMS]
        raise OpscopeError(("\n  " if lines[1:] else " ").join([f"{config}:", *lines]))
    return Plan(_named(list(dict.fromkeys(cases))), out_dir)


def _image_folders(names: list[str], folders: Sequence[Path], problems: list[str]) -> Iterator[str]:
    for name in names:
        path = str(find_path(name, folders))
        if name == "random":
            yield name
        elif not os.path.isdir(path):
            problems.append(f"data is 'random' or a folder of images, and there is no folder {name!r}.")
        elif not any(image_files(path)):
            problems.append(
                f"there are no images in {name}. Give a folder of JPEG or PNG files, or 'random'."
            )
        else:
            yield path


def _cases_of(network: Network, settings: dict[str, list[Any]]) -> list[Case]:
    """A sweep skips what a network cannot do, as long as something is left."""
    cases, refusals = [], []
    plain = _onnx_defaults(network) if network.source == "onnx" else Case(network)
    for values in itertools.product(*settings.values()):
        case = plain._replace(**dict(zip(settings, values, strict=True)))
        try:
            _check(case, plain)
            cases.append(case)
        except OpscopeError as error:
            refusals.append(str(error))
    if not cases:
        raise OpscopeError(f"{network.name}: {refusals[0]}")
    for refusal in refusals:
        notice(printable(f"some cases of {network.name} are skipped: {refusal}"))
    return cases


def _onnx_defaults(network: Network) -> Case:
    if importlib.util.find_spec("onnx") is None:
        raise OpscopeError(f"{network.name} needs onnx, which is not installed. {INSTALL}")
    try:
        inputs = read_inputs(network.model)
    except OpscopeError as error:
        raise OpscopeError(f"{network.name}: {error}") from None
    dtype = next((given.dtype for given in inputs if "float" in given.dtype), "float32")
    return Case(network, "symbolic", batch_size=next(iter(inputs[0].dims), 1) or 1, dtype=dtype)


def _check(case: Case, plain: Case) -> None:
    shape, source = case.input_shape, case.network.source
    if source == "onnx":
        shape = _check_onnx(case, plain)
    elif source == "function" and shape is None:
        raise OpscopeError("it needs input_shape, the shape of one sample, such as [3, 224, 224].")
    elif source == "torchvision" and shape and (len(shape) not in (3, 4) or shape[0] != 3):
        raise OpscopeError(
            f"input_shape is one sample, without the batch, such as [3, 224, 224]; not {list(shape)}."
        )
    if case.engine == ONNX_RUNTIME and case.dtype == "bfloat16":
        raise OpscopeError("symbolic inference runs on ONNX Runtime, which takes no bfloat16 input.")
    if case.data != "random" and shape and (len(shape) != 3 or shape[0] not in (1, 3)):
        raise OpscopeError(f"images need an input of [1 or 3, height, width], and it takes {list(shape)}.")


def _check_onnx(case: Case, plain: Case) -> tuple[int, ...]:
    if case.engine != ONNX_RUNTIME:
        raise OpscopeError("an ONNX file runs only with mode 'symbolic' and train false.")
    if case.dtype != plain.dtype:
        raise OpscopeError(f"the file fixes its dtype at {plain.dtype}.")
    inputs = read_inputs(case.network.model)
    first, *_ = (given.shape(case.batch_size, case.input_shape) for given in inputs)
    if (first or (1,))[0] != case.batch_size:
        raise OpscopeError(
            f"the file fixes its batch size at {plain.batch_size}. Use that, or export a dynamic batch."
        )
    if case.input_shape not in (None, first[1:]):
        raise OpscopeError(
            f"input_shape {list(case.input_shape or ())} does not fit its input {inputs[0]}. "
            "Give the shape of one sample, without the batch."
        )
    return first[1:]


def _missing_from_machine(cases: list[Case], wants_gpu: bool) -> Iterator[str]:
    needed = {"torch" for case in cases if case.network.source != "onnx"}
    needed |= {name for case in cases if case.engine == ONNX_RUNTIME for name in ("onnx", "onnxruntime")}
    needed |= {"PIL" for case in cases if case.data != "random"}
    missing = sorted(name for name in needed if importlib.util.find_spec(name) is None)
    yield from (f"these cases need {name}, which is not installed. {INSTALL}" for name in missing)
    if wants_gpu and not any(map(glob.glob, _GPU_DRIVERS)):
        yield 'dev is "gpu", but this machine has no GPU. Use "dev": "cpu".'
        return
    on_gpu = {
        "onnxruntime" if case.engine == ONNX_RUNTIME else "torch" for case in cases if case.dev == "gpu"
    }
    for name in sorted(on_gpu.difference(missing)):
        if subprocess.run([sys.executable, "-c", _SEES_GPU[name]], capture_output=True).returncode:
            yield f'dev is "gpu", but {name} sees no GPU. Install its GPU build, or use "dev": "cpu".'


def _named(cases: list[Case]) -> dict[str, Case]:
    """Each name has the network, the mode and whatever else tells the cases apart."""
    swept = {key for key in Case._fields if len({getattr(case, key) for case in cases}) > 1}
    named: dict[str, Case] = {}
    for case in cases:
        words = {
            "train": "train" if case.train else "infer",
            "batch_size": f"b{case.batch_size}",
            "dev": case.dev,
            "threads": f"t{case.threads}",
            "dtype": case.dtype,
            "fusion": case.fusion,
            "data": os.path.basename(case.data)[:40],
            "input_shape": "x".join(map(str, case.input_shape or ()))[:40],
            "dry_run": f"d{case.dry_run}",
            "iteration": f"i{case.iteration}",
        }
        parts = [
            os.path.basename(case.network.name)[-60:],
            case.mode,
            *(w for k, w in words.items() if k in swept),
        ]
        stem = re.sub(r"[^\w.-]+", "-", "-".join(parts), flags=re.ASCII).strip("-.")
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        named[next(name for name in names if name not in named)] = case
    return named
