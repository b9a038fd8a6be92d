"""Flax Linen modules."""

from rem_tsrl.networks.encoders import Network, has_large_images
from rem_tsrl.networks.mlp import ACTIVATIONS, MLP, EnsembleModule, apply_mlp
from rem_tsrl.networks.tdm import BoundTdm, Tdm

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "BoundTdm",
    "EnsembleModule",
    "Network",
    "Tdm",
    "apply_mlp",
    "has_large_images",
]
