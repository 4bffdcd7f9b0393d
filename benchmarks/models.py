"""The models that the benchmarks share."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 1000


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def mlp_loader(batches: int, shuffle: bool = False) -> DataLoader:
    data = TensorDataset(torch.randn(32 * batches, 64), torch.randint(10, (32 * batches,)))
    return DataLoader(data, batch_size=32, shuffle=shuffle)


def blocks(layers: int = 12, width: int = 256) -> nn.Sequential:
    """By default 9.5M parameters in 144 tensors."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    )


class Transformer(nn.Module):
    """By default 10.0M parameters."""

    _no_split_modules = ("TransformerEncoderLayer",)

    def __init__(self, layers: int = 12) -> None:
        super().__init__()
        self.blocks = blocks(layers)
        self.embed, self.head = nn.Embedding(VOCABULARY, 256), nn.Linear(256, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens))).transpose(1, 2)


def token_loader(batches: int) -> DataLoader:
    """Batches of 4 sequences of 32 tokens."""
    tokens = torch.randint(VOCABULARY, (2, 4 * batches, 32), generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(*tokens), batch_size=4)


class Constant(nn.Module):
    """Holds `inner`'s parameters and gives each a normal gradient, at almost no cost."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.slopes = [torch.randn_like(parameter) * 1e-3 for parameter in inner.parameters()]

    def forward(self, x: Tensor) -> Tensor:
        self.slopes = [slope.to(x.device) for slope in self.slopes]
        pairs = zip(self.inner.parameters(), self.slopes, strict=True)
        return sum(parameter.flatten() @ slope.flatten() for parameter, slope in pairs)
