import os
import tempfile

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Inductor's usual cache may hold kernels for another CPU's vector width, which corrupt memory here."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="opscope-inductor-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
