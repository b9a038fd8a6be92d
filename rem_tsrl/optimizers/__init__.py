"""Optax gradient transformations."""

from typing import Any

import optax

from rem_tsrl.optimizers.soap import scale_by_soap

__all__ = ["OPTIMIZERS", "create_optimizer", "scale_by_soap"]

OPTIMIZERS = ("adam", "soap")


def create_optimizer(
    name: str = "adam",
    learning_rate: Any = 0.0,
    *,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    max_grad_norm: Any = None,
    use_bfloat16: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Creates Adam or SOAP with gradient clipping and decoupled weight decay.

    The numeric arguments may be traced, and the optimizer's state does not depend on them. An
    update function can therefore create the optimizer anew at each step.

    Args:
        name: "adam" or "soap".
        learning_rate: The step size.
        eps: The term that Adam adds to its denominator. SOAP uses 1e-12.
        weight_decay: The decay of the parameters per unit of `learning_rate`, as in AdamW.
        max_grad_norm: The global norm at which gradients are clipped, or None for no clipping.
        use_bfloat16: Whether SOAP uses a CPU's bfloat16 instructions for its wide matmuls.

    Returns:
        An Optax chain. See `scale_by_soap` for the keyword `step` of its `update`.
    """
    if name not in OPTIMIZERS:
        raise ValueError(f"name must be one of {OPTIMIZERS}, not {name!r}.")
    is_soap = name == "soap"
    return optax.chain(
        optax.identity() if max_grad_norm is None else optax.clip_by_global_norm(max_grad_norm),
        scale_by_soap(use_bfloat16=use_bfloat16) if is_soap else optax.scale_by_adam(eps=eps),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
