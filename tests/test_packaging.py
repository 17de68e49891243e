"""An editable install finds files that a wheel would leave out, so the other tests miss them."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_wheel_takes_every_package_and_data_file():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", *setup["package-data"]["*"]]
    files = [
        path.relative_to(ROOT)
        for folder in setup["package-dir"].values()
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    ]
    assert [file for file in files if not (ROOT / file.parent / "__init__.py").exists()] == []
    assert [file for file in files if not any(map(file.match, patterns))] == []


@pytest.mark.parametrize("can_cache", [True, False])
def test_quantizing_writes_nothing_into_the_installed_package(tiny_model, tmp_path, can_cache):
    site, home = tmp_path / "site", tmp_path / "home"
    for name in ("client", "daemon", "shared", "tools", "worker"):
        shutil.copytree(ROOT / name, site / "pyrite" / name, ignore=lambda *_: ["__pycache__"])
    home.mkdir() if can_cache else home.touch()
    installed = set(site.rglob("*"))
    env = {"PYTHONPATH": str(site), "HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    pack = ["pack", tiny_model("granite"), tmp_path / "out", "--bits=4"]
    command = [sys.executable, "-B", "-m", "pyrite.tools", *pack]
    subprocess.run(command, env=os.environ | env, cwd=site, check=True)
    assert set(site.rglob("*")) == installed
    assert any(tmp_path.rglob("*.nbi")) == can_cache


def test_installing_clears_the_cache_that_an_earlier_release_left(tmp_path, monkeypatch):
    folder = tmp_path / "pyrite/tools/pack/__pycache__"
    folder.mkdir(parents=True)
    for file in (folder / "affine._try-97.py311.nbi", folder / "affine._try-97.py311.1.nbc"):
        file.touch()
    (other := tmp_path / "other.py").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    runpy.run_path(ROOT / "setup.py")["remove_leftover_cache"]()
    assert list(tmp_path.iterdir()) == [other]
