"""The models and layers that mlx-lm lacks, or that must take less memory than its own.

Import them through `ModelCode.load`, which gives them the `mx` and `nn` of one back end.
"""
