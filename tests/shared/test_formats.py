"""Each weight format is recognised from its tensors, and a header that lies is refused."""

import pytest

from pyrite.shared.checkpoint.formats import FORMATS
from pyrite.shared.checkpoint.stored import describe
from pyrite.shared.checkpoint.tensors import DTYPES, Tensor
from pyrite.shared.errors import PyriteError
from support.weight_formats import CASES, COLS, ROWS

CONFIG = {"quantization": {"group_size": 64}}


def on_disk(name):
    matrix, tensors = CASES[name](ROWS, COLS)[0], {}
    for role, part in matrix.format.parts(ROWS, COLS).items():
        array = matrix.arrays[role]
        dtype = next(each for each in part.dtypes if DTYPES[each] == array.dtype)
        tensors[role] = Tensor(role, None, 0, dtype, array.shape)
    return matrix.format, tensors


def test_every_format_has_a_case():
    assert {type(on_disk(name)[0]) for name in CASES} == set(FORMATS)


@pytest.mark.parametrize("name", CASES)
def test_a_format_is_recognised_unless_a_tensor_is_short(name):
    format, tensors = on_disk(name)
    tensors["bias"] = Tensor("bias", None, 0, "F32", (ROWS,))
    assert describe("m", tensors, CONFIG) == (format, ROWS, COLS, tensors)
    for role in tensors.keys() - {"escapes"}:
        with pytest.raises(PyriteError, match="no format"):
            describe("m", tensors | {role: tensors[role].cut(slice(1, None))}, CONFIG)


@pytest.mark.parametrize(
    "name, role, change",
    [
        ("fp8-f32", "scales", {"shape": (3, 2)}),
        ("affine-4", "biases", {"dtype": "I16"}),
        ("affine-4", "weight", {"shape": (ROWS, COLS * 7 // 32)}),
        ("lossless", "starts", {"dtype": "F32"}),
        ("mxfp4", "scales", {"dtype": "BF16"}),
        ("dense", "weight", {"shape": (0, COLS)}),
    ],
)
def test_a_tensor_of_the_wrong_type_or_shape_is_refused(name, role, change):
    _, tensors = on_disk(name)
    with pytest.raises(PyriteError, match="no format"):
        describe("m", tensors | {role: tensors[role]._replace(**change)}, CONFIG)
