"""The tests here need no network, and keep their captures in build/gpu-check."""

import re
import shutil

import pytest
from support import ROOT

from opscope.doctor.driver import count_devices

KEPT = ROOT / "build/gpu-check"


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not count_devices():
        pytest.exit("this machine has no NVIDIA GPU", returncode=1)


@pytest.fixture
def folder(request):
    path = KEPT / re.sub(r"\W+", "-", request.node.name).strip("-")
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path
