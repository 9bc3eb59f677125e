"""Helpers that many tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
TORCHRUN = ROOT / "tests" / "loopback_torchrun.py"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="there is no ../shared folder")


def python(*args, cwd=None, env=None, check=True, executable=sys.executable, timeout=300):
    """Run a real Python process, with `env` added to the environment."""
    done = subprocess.run(
        [str(executable), *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    if check:
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*args, **options):
    return python("-m", "opscope", *args, **options)


def cli_json(*args, **options):
    return json.loads(cli(*args, "--format", "json", **options).stdout)
