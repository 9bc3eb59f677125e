import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

pytest.register_assert_rewrite("support")
