"""CONTRIBUTING.md's rules for imports, including those that are made inside functions."""

import ast
import subprocess
import sys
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
    """The dotted names that a file imports, without the leading `pyrite.`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield f"{prefix}{alias.name}".removeprefix("pyrite.")


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in FORBIDDEN[folder].intersection(n.partition(".")[0] for n in imported(path))
        if not path.is_relative_to(ROOT / "tools" / "verify")
    ]
    assert files and wrong == []


def test_only_the_command_line_imports_the_lab():
    tools = ROOT / "tools"
    files = [path for path in tools.rglob("*.py") if not path.is_relative_to(tools / "lab")]
    importers = {path for path in files for name in imported(path) if name.startswith("tools.lab")}
    assert importers == {tools / "cli.py"}


@pytest.mark.parametrize(
    "heading, names, in_lab",
    [
        ("Commands", ["bench", "doctor", "pack", "simulate", "verify"], False),
        ("Commands for maintainers", ["compare", "quality", "soak", "timings"], True),
    ],
)
def test_the_lab_is_listed_apart_and_loaded_only_for_its_own_commands(heading, names, in_lab):
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "pyrite.tools", *arguments, "--help"]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    section = run().stdout.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
    assert [line.split()[0] for line in section.splitlines()] == names
    for name in names:
        assert ("pyrite.tools.lab" in run(name).stderr) == in_lab
