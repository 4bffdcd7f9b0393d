"""The learning-rate range test."""

from disttrain.range_test.sweep import find_lr

__all__ = ["find_lr"]
