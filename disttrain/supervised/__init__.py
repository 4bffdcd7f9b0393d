"""The supervised training and evaluation steps."""

from disttrain.supervised.evaluator import Evaluator
from disttrain.supervised.predicting import predict
from disttrain.supervised.trainer import Trainer

__all__ = ["Evaluator", "Trainer", "predict"]
