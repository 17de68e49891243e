import math

import numpy as np
import pytest
from click.testing import CliRunner

from pyrite.tools.cli import main
from pyrite.tools.lab.quality import score
from pyrite.tools.pack.packer import pack


def test_scores_of_known_distributions():
    reference = np.log([[[0.6, 0.4], [0.5, 0.5]]])
    result = score(reference, np.log([[[0.25, 0.75], [0.5, 0.5]]]) + 7, [[1, 0]])
    assert result.perplexity == pytest.approx(4)
    assert result.divergence == pytest.approx(0.6 * math.log(2.4) + 0.4 * math.log(0.4 / 0.75))
    assert result.agreement == 0


def test_the_command_tells_exact_packs_from_lossy_ones(tiny_model, tmp_path):
    source, forms = tiny_model("granite_bf16"), ("lossless", "8-bit", "4-bit")
    for form in forms:
        pack(source, tmp_path / form, form)
    arguments = ["quality", source, *(tmp_path / form for form in forms), "--passages=1"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    rows = result.stdout.splitlines()[3:]
    lossless, eight, four = (float(row.split("|")[4].split()[0]) for row in rows)
    assert 0 == lossless < eight < four
