"""Other people's files, such as the makers' templates, which may lie beside the checkout."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared"


def outside(name):
    """The path of such a file or folder. The test is skipped without it."""
    if not (path := FOLDER / name).exists():
        pytest.skip(f"{path} is absent")
    return path
