"""mlx-lm's model, with Pyrite's layers in place of those that hold weights."""
