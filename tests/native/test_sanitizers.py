import shutil
import subprocess

import pytest
from support import ROOT

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake on PATH"),
]


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_core_is_clean_under(sanitizer, tmp_path):
    build = ROOT / "build" / sanitizer.replace(",", "-")
    options = [f"-DOPSCOPE_SANITIZER={sanitizer}", "-DOPSCOPE_STRESS=ON", "-DOPSCOPE_WERROR=ON"]
    subprocess.run(["cmake", "-S", ROOT / "native", "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    steady = ["setarch", "-R"] if subprocess.run("setarch -R true", shell=True).returncode == 0 else []
    for program in ("stress", "gpu_stress"):
        done = subprocess.run([*steady, build / program, tmp_path], capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", ""), program
