"""Build a model's classes from its config, with no weights."""

from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.shared.spec.model import ModelSpec
from pyrite.worker.backends.model_code import LAYERS, ModelCode


def build_model(config: dict[str, Any], code: ModelCode) -> Any:
    """Its parameters are lazy and take no memory. Code that a checkpoint names is never run."""
    module, corrections = code.load(ModelSpec(config).module), code.load(f"{LAYERS}.corrections")
    try:
        config = corrections.corrected_config(config)
        model = module.Model(module.ModelArgs.from_dict(config)).eval()
        corrections.correct_model(model, config)
        return model
    except (AssertionError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise PyriteError(
            f"config.json does not describe a {config['model_type']} model: {error}. "
            "Use the file that the model's publisher ships."
        ) from error
