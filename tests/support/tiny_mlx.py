"""MLX conversions of tiny models, made by stock mlx-lm, with the logits that it gives on them.

mlx-lm runs in a process of its own, which spares the tests its import of transformers.
"""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support import tiny
from support.tiny_others import OTHERS, config_of

TOKENS = np.random.RandomState(0).randint(len(tiny.SPECIAL), 320, 24).tolist()


def convert(folder, conversions):
    """Make each `(name, form)` under `folder`; return its `folder`, `tokens` and `logits`.

    A name is a tiny case or one of `OTHERS`. A form is a number of bits, `mixed` (every width
    from 2 to 8, by layer and matrix), `mxfp4`, `mxfp8`, or `plain` for no quantization.
    """
    command = [sys.executable, "-m", __name__, str(folder), json.dumps(conversions)]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent, stdout=subprocess.DEVNULL)
    targets = {(name, form): folder / f"{name}-{form}" for name, form in conversions}
    return {
        key: SimpleNamespace(folder=target, tokens=TOKENS, logits=np.load(target / "logits.npy"))
        for key, target in targets.items()
    }


def _convert(target, name, form):
    import mlx.core as mx
    from mlx_lm import utils

    model, config = _random_model(name) if name in OTHERS else _tiny_model(target, name)
    if form == "mixed":
        widths = iter([2, 3, 4, 5, 6, 8, 4] * 100)

        def mixed(path, module):
            return {"bits": next(widths), "group_size": 32 if "down" in path else 64}

        model, config = utils.quantize_model(model, config, 64, 4, quant_predicate=mixed)
    elif form != "plain":
        bits, mode = (form, "affine") if isinstance(form, int) else (None, form)
        model, config = utils.quantize_model(model, config, None, bits, mode)
    utils.save_model(target, model)
    utils.save_config(config, target / "config.json")
    tiny.write_tokenizer(target)
    model, _ = utils.load_model(target)
    np.save(target / "logits.npy", model(mx.array([TOKENS]))[0].astype(mx.float32))


def _tiny_model(target, name):
    from mlx_lm import utils

    # mlx-lm ignores `truncate`, so give it a config that it computes correctly.
    scaling = tiny.CASES[name][1].get("rope_scaling") or {}
    changes = {"rope_scaling": scaling | {"truncate": True}} if "truncate" in scaling else {}
    source = tiny.build(name, target.with_name(f"{target.name}-source"), **changes)
    return utils.load_model(source, strict=False)  # it only drops an MTP layer numbered 61


def _random_model(name):
    import mlx.core as mx
    from mlx.utils import tree_map
    from mlx_lm import utils

    config = config_of(name)
    model_class, args_class = utils._get_classes(config)
    mx.random.seed(0)
    model = model_class(args_class.from_dict(config))
    # Routers start as zeros and norms as ones.
    model.update(tree_map(lambda w: w + 0.05 * mx.random.normal(w.shape), model.parameters()))
    return model, config


if __name__ == "__main__":
    for name, form in json.loads(sys.argv[2]):
        _convert(Path(sys.argv[1]) / f"{name}-{form}", name, form)
