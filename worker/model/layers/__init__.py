"""The models and layers that mlx-lm lacks, or that must take less memory than its own."""
