"""Build a model's classes from its config, with no weights."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.shared.spec.model import ModelSpec
from pyrite.worker.model.layers import scans
from pyrite.worker.model.layers.corrections import correct_model, corrected_config


def build_model(config: dict[str, Any]) -> Any:
    """Its parameters are lazy and take no memory. Code that a checkpoint names is never run."""
    module = import_model_module(ModelSpec(config).module)
    for name in ("cache", "rope_utils"):  # which the corrections use
        import_model_module(f"mlx_lm.models.{name}")
    scans.install()
    try:
        config = corrected_config(config)
        model = module.Model(module.ModelArgs.from_dict(config)).eval()
        correct_model(model, config)
        return model
    except (AssertionError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise PyriteError(
            f"config.json does not describe a {config['model_type']} model: {error}. "
            "Use the file that the model's publisher ships."
        ) from error


def import_model_module(name: str) -> ModuleType:
    """Import one of mlx-lm's modules without running the package's `__init__`.

    That would import transformers, and PyTorch where it is installed: seconds, and up to 200 MB.
    """
    if "mlx_lm" in sys.modules:
        return importlib.import_module(name)
    spec = importlib.util.find_spec("mlx_lm")
    assert spec
    sys.modules["mlx_lm"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["mlx_lm"]
