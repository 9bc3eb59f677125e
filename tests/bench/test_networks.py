"""torchvision's networks as `opscope bench` builds them. The meta device has shapes and does no work."""

import pytest

from opscope.bench.case import Network

torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")


@pytest.mark.parametrize(
    ("name", "shape", "outputs"),
    [
        ("resnet50", (3, 224, 224), [(2, 1000)]),
        ("mobilenet_v2", (3, 224, 224), [(2, 1000)]),
        ("inception_v3", (3, 299, 299), [(2, 1000)]),
        ("ssd300_vgg16", (3, 300, 300), [(2, 8732, 4), (2, 8732, 91)]),
        ("lraspp_mobilenet_v3_large", (3, 520, 520), [(2, 21, 520, 520)]),
        ("r3d_18", (3, 16, 112, 112), [(2, 400)]),
    ],
)
def test_each_gets_the_input_that_it_was_designed_for(name, shape, outputs, tmp_path, monkeypatch):
    from opscope.bench.worker.torch_graph import tensors_in
    from opscope.bench.worker.torch_networks import build

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with torch.device("meta"):
        model, own = build(Network(name, "torchvision", name))
        found = tensors_in(model.train()(torch.empty(2, *own)))
    assert (own, [tensor.shape for tensor in found]) == (shape, outputs)
    assert not list(tmp_path.iterdir())  # nothing was downloaded
