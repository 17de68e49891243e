"""The MLX back end, made for Apple silicon."""
