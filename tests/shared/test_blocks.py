from pyrite.shared.checkpoint.blocks import Block
from pyrite.shared.checkpoint.stored import describe
from pyrite.shared.checkpoint.tensors import File, Tensor


def test_a_layout_across_shards_does_not_depend_on_where_objects_are_in_memory(tmp_path):
    def places(files):
        matrices = {}
        for name, file in zip("ab", files, strict=True):
            file.path = tmp_path / name
            matrices[name] = describe(name, {"weight": Tensor(name, file, 64, "F32", (4, 4))}, {})
        return {t.name: place for t, place in Block(matrices).layout(4).places.items()}

    files = [File(tmp_path, tmp_path.stat()) for _ in range(2)]
    assert places(files) == places(files[::-1])
