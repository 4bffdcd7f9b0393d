"""Metrics that give the one-process value on any layout."""

from disttrain.metrics.base import Metric
from disttrain.metrics.basic import Accuracy, Average, EpochMetric, RunningAverage
from disttrain.metrics.foreign import as_metric
from disttrain.metrics.loss import Loss

__all__ = ["Accuracy", "Average", "EpochMetric", "Loss", "Metric", "RunningAverage", "as_metric"]
