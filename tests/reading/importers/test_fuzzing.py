"""The same few hundred inputs for each fuzzer, so that they keep working between longer runs."""

import pytest
from support import ROOT, python

pytestmark = pytest.mark.long

pytest.importorskip("atheris")


@pytest.mark.parametrize("target", sorted(path.name for path in ROOT.glob("fuzz/fuzz_*.py")))
def test_a_short_run_finds_nothing(tmp_path, target):
    options = ("-runs=300", "-seed=1", "-len_control=0", "-max_len=300")
    env = {"TMPDIR": str(tmp_path), "PYTHONHASHSEED": "0"}
    done = python(ROOT / "fuzz" / target, *options, cwd=tmp_path, env=env)
    assert "Done 300 runs" in done.stderr
