"""Pickles values for other processes. As torch pickles a view, a row of a table takes the whole table with it."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


class Pickler(pickle.Pickler):
    """Writes only a view's own elements."""

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented
