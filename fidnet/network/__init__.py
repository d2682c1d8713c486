"""FIDNet as a PyTorch module."""

from fidnet.network.model import FIDNet

__all__ = ["FIDNet"]
