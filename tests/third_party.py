"""Importing other projects' models for the tests."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path

import torch

# Where the Makefile puts torchvision and timm.
VISION = str(Path(sys.prefix) / "vision")


@functools.cache
def torchvision():
    """Its models are plain Python, but a CUDA build's import fails beside a CPU build of torch without these ops."""
    sys.path.append(VISION)
    folder = Path(importlib.util.find_spec("torchvision").origin).parent
    try:
        for library in folder.glob("_C*.so"):
            torch.ops.load_library(library)
    except OSError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return importlib.import_module("torchvision")


@functools.cache
def timm(part):
    torchvision()
    return importlib.import_module(f"timm.{part}")
