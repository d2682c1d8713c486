"""Cross attention as one small matrix for each band."""

import torch
from torch import Tensor, nn

from fidnet.config import ATTENTION_HEADS
from fidnet.network.fusion import CrossAttention

_MIN_NORM = 1e-12  # as in torch.nn.functional.normalize
_EXCLUDED_LOGIT = -1e9


def _flatten_pixels(features: Tensor) -> Tensor:
    """(images, channels, rows, columns) to (images, pixels, channels)."""
    return features.permute(0, 2, 3, 1).flatten(1, 2)


def _compute_norms(features: Tensor) -> Tensor:
    return (features * features).sum(dim=(2, 3)).sqrt().clamp_min(_MIN_NORM)


class MixingMatrix(nn.Module):
    """The attention weights of all heads, with the output projection multiplied in."""

    temperature: Tensor
    other_heads: Tensor
    projection: Tensor

    def __init__(self, attention: CrossAttention) -> None:
        super().__init__()
        width = attention.out.in_channels
        head = torch.arange(width) // (width // ATTENTION_HEADS)
        self.register_buffer("temperature", attention.affinity.temperature.detach()[head, 0])
        self.register_buffer("other_heads", (head[:, None] != head) * _EXCLUDED_LOGIT)
        self.register_buffer("projection", attention.out.weight.detach().flatten(1))

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        products = _flatten_pixels(queries).mT @ _flatten_pixels(keys)
        cosines = products / _compute_norms(queries)[:, :, None] / _compute_norms(keys)[:, None, :]
        return self.projection @ (cosines * self.temperature + self.other_heads).softmax(dim=-1)


class FoldedAttention(nn.Module):
    """Scales and projects the small matrix, which saves three passes over the pixels."""

    def __init__(self, attention: CrossAttention) -> None:
        super().__init__()
        self.query, self.key_value = attention.query, attention.key_value
        self.mixing = MixingMatrix(attention)

    def forward(self, source: Tensor, complement: Tensor) -> Tensor:
        keys, values = self.key_value(complement).chunk(2, dim=1)
        attended: Tensor = _flatten_pixels(values) @ self.mixing(self.query(source), keys).mT
        return torch.unflatten(attended, 1, source.shape[2:]).permute(0, 3, 1, 2)
