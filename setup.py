"""The package is described in pyproject.toml. This lists its folders, and clears the way."""

import contextlib
import os
import sysconfig
from pathlib import Path


def remove_leftover_cache() -> None:
    """Pyrite 0.2.0 let Numba write into the installed package, and pip leaves those files there.

    Python takes their folder for an empty `pyrite.tools.pack`, which hides an editable install.
    """
    folder = Path(sysconfig.get_path("purelib"), "pyrite/tools/pack/__pycache__")
    with contextlib.suppress(OSError):
        for file in folder.glob("affine.*.nb[ci]"):
            file.unlink()
        os.removedirs(folder)  # and its parents, as far as they are empty


if __name__ == "__main__":
    from setuptools import find_packages, setup

    remove_leftover_cache()
    setup(packages=[f"pyrite.{name}" for name in find_packages()])
