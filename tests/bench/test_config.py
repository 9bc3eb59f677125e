"""From a config to its cases, and the mistakes that are refused before any work."""

import glob
import json

import pytest
from support import cli, python

from opscope import OpscopeError
from opscope.bench.case import Case, Network
from opscope.bench.plan import make_plan

pytest.importorskip("torchvision")

LEFT_OUT = object()
MXNET_CONFIG = {
    "test": "profile",
    "network": "resnet-50",
    "batch_size": 8,
    "dev": "cpu",
    "dry_run": 5,
    "iteration": 20,
    "out_dir": "out",
}
MXNET_CASE = Case(Network("resnet-50", "torchvision", "resnet50"), batch_size=8, dry_run=5, iteration=20)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plan(tmp_path):
    def make(content=None, file="config.json", **keys):
        config = {key: value for key, value in (MXNET_CONFIG | keys).items() if value is not LEFT_OUT}
        content = json.dumps(config) if content is None else content
        (tmp_path / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_plan(tmp_path / file)

    return make


def test_the_config_of_mxnet_users_works_as_it_is(plan):
    made = plan()
    assert made.cases == {"resnet-50-imperative": MXNET_CASE}
    assert str(made.out_dir) == "out"


@pytest.mark.parametrize(
    ("content", "file"),
    [
        (json.dumps(MXNET_CONFIG, indent=1).replace("\n", "\r\n").encode("utf-8-sig"), "c.json"),
        (json.dumps(MXNET_CONFIG).encode("utf-16"), "c.JSON"),
        ('{"Network": " ResNet50 ", "Batch Size": "8", "dev": "CPU", "dry-run": 5.0, "data": null}', "c.txt"),
        (
            '// mine\n{"network": ["resnet50_v1", "resnet_50",], /* "a" */ "batch_size": 8, "_why": "//",}',
            "c",
        ),
        ('\ufeffnetwork = "resnet-50"\r\nbatch_size = 8 # eight\r\ntrain = "No"\r\n', "c.toml"),
    ],
)
def test_it_may_be_saved_and_spelled_in_other_ways(plan, content, file):
    assert list(plan(content, file).cases.values()) == [MXNET_CASE]


def test_a_list_sweeps_its_key_and_names_tell_the_cases_apart(plan):
    cases = plan(mode=["imperative", "symbolic"], train=[False, True], batch_size=[1, 8, "8"]).cases
    assert len(cases) == 8
    assert cases["resnet-50-symbolic-train-b1"].engine == "torch.export"
    assert cases["resnet-50-symbolic-infer-b8"].engine == "ONNX Runtime"


@pytest.mark.parametrize(
    ("written", "shapes"),
    [
        ([3, 64, 64], [(3, 64, 64)]),
        ("3,64,64", [(3, 64, 64)]),
        ([[3, 8, 8], "3x9x9"], [(3, 8, 8), (3, 9, 9)]),
    ],
)
def test_a_shape_is_one_value(plan, written, shapes):
    assert [case.input_shape for case in plan(input_shape=written).cases.values()] == shapes


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("vgg-16", "vgg16"),
        ("VGG11_bn", "vgg11_bn"),
        ("inception-v3", "inception_v3"),
        ("mobilenet", "mobilenet_v2"),
        ("squeezenet1.1", "squeezenet1_1"),
        ("ssd", "ssd300_vgg16"),
        ("vgg16_reduced_ssd_300", "ssd300_vgg16"),
        ("SSD-MobileNet", "ssdlite320_mobilenet_v3_large"),
    ],
)
def test_network_names(plan, name, model):
    assert [case.network.model for case in plan(network=name).cases.values()] == [model]


def test_every_torchvision_name_is_its_own_network(plan):
    from torchvision.models import list_models

    assert sorted(case.network.model for case in plan(network=list_models()).cases.values()) == list_models()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batchsiz": 4}, "Did you mean 'batch_size'"),
        ({"device": "cpu"}, "Did you mean 'dev'"),
        ({"Batch_Size": 4}, "batch_size is given twice"),
        ({"network": "resnett-50"}, "Did you mean 'resnet-50'"),
        ({"network": "resnet-51"}, "Did you mean 'resnet-50'.*18, 34, 50"),
        ({"network": "inception-resnet-v2"}, "Did you mean 'inception-v3'"),
        ({"network": LEFT_OUT}, "network is missing"),
        ({"network": "gone.onnx"}, "no file gone.onnx"),
        ({"network": "nowhere:build"}, "no module 'nowhere'"),
        ({"mode": "hybird"}, "Did you mean 'hybrid'"),
        ({"mode": []}, "empty list"),
        ({"batch_size": 0}, "whole number from 1"),
        ({"batch_size": None}, "not null"),
        ({"batch_size": float("nan")}, "not nan"),
        ({"batch_size": True}, "whole number"),
        ({"batch_size": "1.000"}, "whole number"),
        ({"train": "maybe"}, "true or false"),
        ({"test": "train"}, "test is 'profile'"),
        ({"data": "photos"}, "no folder 'photos'"),
        ({"data": "."}, "no images"),
        ({"input_shape": [8, 3, 224, 224]}, "without the batch"),
        ({"mode": "symbolic", "dtype": "bf16"}, "no bfloat16"),
        ({"batch_size": list(range(1, 101)), "threads": list(range(1, 12))}, "1,100 cases"),
    ],
)
def test_a_mistake_names_its_fix(plan, keys, message):
    with pytest.raises(OpscopeError, match=message):
        plan(**keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("[]", "one object"),
        ('{\n"network" "alexnet"}', "line 2"),
        ('{"network": "alexnet", "network": "vgg-11"}', "given twice"),
        ("[" * 100_000, "not valid JSON"),
        (b'{"network": "\xe9"}', "not UTF-8"),
        (" " * 2**21, "over 1 MiB"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_config(plan, content, message):
    with pytest.raises(OpscopeError, match=message):
        plan(content)


def test_a_function_is_checked_without_being_run(plan, tmp_path):
    (tmp_path / "my_nets.py").write_text("raise SystemExit\ndef build_net(): ...\n")
    for network in ("my_nets:build_net", "./my_nets.py:build_net"):
        (case,) = plan(network=network, input_shape=[4]).cases.values()
        assert case.network == Network(network, "function", "my_nets:build_net", str(tmp_path))
    with pytest.raises(OpscopeError, match="Did you mean 'build_net'"):
        plan(network="my_nets:buildnet", input_shape=[4])
    with pytest.raises(OpscopeError, match="needs input_shape"):
        plan(network="my_nets:build_net")


def test_an_onnx_file_decides_what_it_can_be_asked(plan, tmp_path):
    onnx = pytest.importorskip("onnx")
    for name, shape in (("fixed", "2, 4"), ("open", "N, M")):
        text = f"<ir_version: 8> g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}"
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"{name}.onnx")
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1")

    (case,) = plan(network="fixed.onnx", batch_size=LEFT_OUT, mode=["imperative", "symbolic"]).cases.values()
    assert (case.engine, case.batch_size) == ("ONNX Runtime", 2)
    assert len(plan(network="open.onnx", input_shape=[5], batch_size=[1, 2]).cases) == 2
    for keys, message in [
        ({"network": "fixed.onnx"}, "fixes its batch size at 2"),
        ({"network": "fixed.onnx", "batch_size": 2, "input_shape": [5]}, "does not fit"),
        ({"network": "fixed.onnx", "train": True}, "only with mode 'symbolic'"),
        ({"network": "open.onnx"}, "Give input_shape"),
        ({"network": "text.onnx"}, "ONNX model"),
    ]:
        with pytest.raises(OpscopeError, match=message):
            plan(**keys)


@pytest.mark.skipif(bool(glob.glob("/dev/nvidia*") + glob.glob("/dev/kfd")), reason="there is a GPU")
def test_all_mistakes_come_at_once_and_nothing_is_written(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"network": ["alexnet", "alexnt"], "dev": "gpu", "mod": 1}))
    done = cli("bench", "-c", "c.json", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert all(text in done.stderr for text in ("mean 'alexnet'", "mean 'mode'", "no GPU"))
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


def test_planning_imports_no_framework(plan, tmp_path):
    plan(mode=["imperative", "symbolic"])
    code = (
        "import pathlib, sys; from opscope.bench.plan import make_plan;"
        "make_plan(pathlib.Path('config.json'));"
        "print({'torch', 'torchvision', 'onnxruntime', 'numpy'} & set(sys.modules))"
    )
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "set()"
