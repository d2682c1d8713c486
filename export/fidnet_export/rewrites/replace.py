"""Swapping layers inside a module tree."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", bound=nn.Module)


def replace_layers(
    root: nn.Module, layer_type: type[Layer], create_layer: Callable[[Layer], nn.Module]
) -> None:
    for name, child in root.named_children():
        if isinstance(child, layer_type):
            setattr(root, name, create_layer(child))
        else:
            replace_layers(child, layer_type, create_layer)
