"""CONTRIBUTING.md's rules for imports, including those that are made inside functions."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MLX, TORCH = {"mlx", "mlx_lm"}, {"torch", "transformers"}
FORBIDDEN = {
    "shared": {"daemon", "worker", "client", "tools"} | MLX | TORCH,
    "daemon": {"worker", "client", "tools"} | MLX | TORCH,
    "client": {"daemon", "worker", "tools"} | MLX | TORCH,
    "worker": {"daemon", "client", "tools"} | TORCH,
    "tools": TORCH,
}


def imported(path):
    """The folders of Pyrite, and the libraries, that a file imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield f"{prefix}{alias.name}".removeprefix("pyrite.").partition(".")[0]


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in FORBIDDEN[folder].intersection(imported(path))
        if not path.is_relative_to(ROOT / "tools" / "verify")
    ]
    assert files and wrong == []
