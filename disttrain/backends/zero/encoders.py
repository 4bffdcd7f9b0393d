"""torch's TransformerEncoder evaluates padded batches as nested tensors, which ZeRO-3's hooks break."""

from typing import Any

import torch
from torch import Tensor, nn

_ARGUMENTS = ("src", "mask", "src_key_padding_mask")


class PlainPath:
    """Keeps an encoder off that path, and gives its result: zeros in place of the padding."""

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._padding: Tensor | None = None
        encoder.use_nested_tensor = False
        encoder.register_forward_pre_hook(self._note_padding, with_kwargs=True)
        encoder.layers[-1].register_forward_hook(self._zero_padding)

    def _note_padding(self, encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        source, mask, padding = map(given.get, _ARGUMENTS)
        self._padding = None
        # These are torch's conditions for the nested path.
        if encoder.layers[0].training or torch.is_grad_enabled() or torch.is_autocast_enabled():
            return
        if source is None or source.ndim != 3 or padding is None or mask is not None:
            return
        if torch.backends.mha.get_fastpath_enabled():
            is_padding = padding != 0
            self._padding = is_padding & (is_padding[:, 1:] >= is_padding[:, :-1]).all()

    def _zero_padding(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        padding, self._padding = self._padding, None
        return None if padding is None else output.masked_fill(padding.unsqueeze(-1), 0)


def keep_encoders_plain(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            PlainPath(module)
