import subprocess
import sys


def test_a_request_imports_no_slow_library(tiny_service):
    code = "import sys; from pyrite.client import Client; Client().status(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=tiny_service.env, text=True)
    assert not {"asyncio", "numpy", "rich", "huggingface_hub"} & set(loaded.split())
