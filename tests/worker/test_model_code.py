"""Each back end has its own copy of the models' code, and leaves MLX and mlx-lm as they were."""

import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from pyrite.worker.backends.cpu.stand_in import CPU_CODE
from pyrite.worker.backends.mlx.attention import MLX_CODE
from pyrite.worker.backends.model_code import LAYERS
from support import tiny_mlx

# In a process of its own, so that the first look is taken before any of Pyrite is imported.
BOTH_BACK_ENDS = """
import importlib, sys
import mlx.core as mx, mlx.nn

for name in "bailing_moe_linear deepseek_v3 jamba mistral4 qwen3_5_moe".split():
    importlib.import_module(f"mlx_lm.models.{name}")
modules = {name: m for name, m in sys.modules.items() if name.startswith(("mlx.", "mlx_lm."))}

def look():
    found = {}
    for module_name, module in modules.items():
        for name, value in vars(module).items():
            found[module_name, name] = value
            for member, item in vars(value).items() if isinstance(value, type) else ():
                found[module_name, name, member] = item
                for number, cell in enumerate(getattr(item, "__closure__", None) or ()):
                    found[module_name, name, member, number] = cell.cell_contents
    return found

before, device = look(), mx.default_device()
from support.running import embedded

def logits(runtime):
    return runtime.forward(list(range(10, 30)), runtime.new_cache(), 20)

for folder in sys.argv[1:]:
    with embedded(folder, "mlx") as (earlier, _):
        first = logits(earlier)
        with embedded(folder, "cpu") as (cpu, _):
            assert abs(logits(cpu) - first).max() < 1e-4
        assert mx.default_device() == device
        assert (logits(earlier) == first).all()
    with embedded(folder, "mlx") as (later, _):
        assert (logits(later) == first).all()

after = look()
changed = [key for key in before | after if before.get(key) is not after.get(key)]
assert len(before) > 5000 and not changed, changed
"""


def test_both_back_ends_share_a_process_and_nothing_is_left_patched(tiny_model, tmp_path):
    names = ("bailing_moe_linear", "jamba", "mistral4")
    made = tiny_mlx.convert(tmp_path, [(name, "plain") for name in names])
    folders = [tiny_model("qwen3_5_moe"), *(each.folder for each in made.values())]
    command = [sys.executable, "-c", BOTH_BACK_ENDS, *folders]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["mlx_lm.models.bailing_moe_v3", f"{LAYERS}.deepseek_v4"])
def test_each_copy_imports_the_mlx_of_its_back_end(name):
    on_cpu, on_mlx = CPU_CODE.load(name), MLX_CODE.load(name)
    assert on_cpu is CPU_CODE.load(name) and on_cpu.Model is not on_mlx.Model
    assert on_cpu.mx is CPU_CODE.core and on_cpu.nn is CPU_CODE.load("mlx.nn") is not nn
    assert on_mlx.nn is nn
    differing = [key for key, value in vars(mx).items() if getattr(on_mlx.mx, key) is not value]
    assert differing == ["fast"]


def test_a_module_that_does_not_exist_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"mlx_lm\.models\.absent"):
        CPU_CODE.load("mlx_lm.models.absent")
