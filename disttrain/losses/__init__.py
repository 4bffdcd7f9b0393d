"""Checks that a loss is the mean that we take it for."""

from disttrain.losses.probe import LossProbe

__all__ = ["LossProbe"]
