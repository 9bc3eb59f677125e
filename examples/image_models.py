"""The networks of image_classification.py, and the three ways to run them."""

import argparse
import difflib
import re

import torch
from torch import nn
from torchvision import models

GLUON_NAMES = {"mobilenetv2.1.0": "mobilenet_v2", "mobilenet1.0": "mobilenet_v2"}


def plain(name: str) -> str:
    """Punctuation counts only between digits: regnet_x_1_6gf is not regnet_x_16gf."""
    return re.sub(r"(?<!\d)\.|\.(?!\d)", "", re.sub(r"[\W_]+", ".", name.lower()))


def torchvision_name(asked: str) -> str:
    """Gluon's spellings work too: resnet18_v1, inceptionv3, squeezenet1.0."""
    names = {plain(name): name for name in models.list_models(models)} | GLUON_NAMES
    word = re.sub(r"^(resnet\d+)v1$", r"\1", plain(asked))
    if word not in names:
        nearest = names[difflib.get_close_matches(word, names, 1, 0)[0]]
        raise SystemExit(f"torchvision has no model {asked!r}. Did you mean {nearest!r}?")
    return names[word]


def build(args: argparse.Namespace, classes: int) -> nn.Module:
    name = torchvision_name(args.model)
    if args.batch_norm and re.fullmatch(r"vgg\d+", name):
        name += "_bn"
    options = {"aux_logits": False, "init_weights": False} if name in ("inception_v3", "googlenet") else {}
    model = models.get_model(name, num_classes=classes, **options)
    if args.use_thumbnail:
        if not isinstance(model, models.ResNet):
            raise SystemExit("--use_thumbnail is for ResNets only.")
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    if args.use_pretrained:
        own, published = model.state_dict(), models.get_model_weights(name).DEFAULT.get_state_dict()
        # DenseNet's published files have "norm.1" where the model has "norm1".
        published |= {
            re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", key): value for key, value in published.items()
        }
        fitting = {
            key: value for key, value in published.items() if key in own and value.shape == own[key].shape
        }
        model.load_state_dict(fitting, strict=False)
    return model


def in_mode(model: nn.Module, mode: str, batch: torch.Tensor) -> tuple[nn.Module, nn.Module]:
    """What to call for training, and what for validation. Both share the weights of `model`."""
    if mode == "symbolic":
        # A graph is fixed in one of the two states of dropout and batch normalisation.
        return tuple(torch.export.export(model.train(state), (batch,)).module() for state in (True, False))
    runner = torch.compile(model) if mode == "hybrid" else model
    return runner, runner
