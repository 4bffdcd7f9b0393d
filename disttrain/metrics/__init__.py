"""Metrics that give the one-process value on any layout."""

from disttrain.metrics.accuracy import Accuracy
from disttrain.metrics.averages import Average, RunningAverage
from disttrain.metrics.base import Metric
from disttrain.metrics.epoch_metric import EpochMetric
from disttrain.metrics.foreign import as_metric
from disttrain.metrics.loss import Loss

__all__ = ["Accuracy", "Average", "EpochMetric", "Loss", "Metric", "RunningAverage", "as_metric"]
