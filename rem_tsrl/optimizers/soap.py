"""SOAP (Vyas et al., https://arxiv.org/abs/2409.11321): Adam in each dense layer's eigenbasis.

The basis consists of the eigenvectors of the gradient's covariances, one on the side of the
layer's inputs and one on the side of its outputs. An update costs about twice as much as Adam's,
and a precise fit needs far fewer updates.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rem_tsrl.networks import mixed_precision

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.99
_COVARIANCE_DECAY = 0.95
_EPS = 1e-12
_COVARIANCE_PERIOD = 5
_BASIS_PERIOD = 100
_FIRST_BASIS_STEP = 10
_MAX_WIDTH = 1024

_Matmul = Callable[[jax.Array, jax.Array], jax.Array]


class Moments(NamedTuple):
    """The running statistics of one parameter array's gradient.

    Attributes:
        mean: The first moment, in the eigenbasis.
        square: The second moment, in the eigenbasis.
        covariances: The input-side and output-side covariances. Empty if the array gets plain Adam.
        bases: The eigenvectors of each of `covariances`.
    """

    mean: jax.Array
    square: jax.Array
    covariances: tuple[jax.Array, ...]
    bases: tuple[jax.Array, ...]


class SoapState(NamedTuple):
    """The state of `scale_by_soap`.

    Attributes:
        update_count: The number of updates so far, for bias correction.
        moments: The parameter pytree, with `Moments` in place of each array.
    """

    update_count: jax.Array
    moments: Any


def scale_by_soap(*, use_bfloat16: bool = False) -> optax.GradientTransformationExtraArgs:
    """Creates the SOAP preconditioner, to be chained with a learning rate like `scale_by_adam`.

    Arrays named "kernel" whose last two axes are at most 1024 wide are preconditioned, and all
    others get plain Adam. `update` takes an optional keyword `step`, which schedules the covariance
    and basis updates and defaults to the state's own count. Under `jax.vmap`, pass an unbatched
    `step`: a batched one would run the eigendecomposition at every update.

    Args:
        use_bfloat16: Whether a CPU with bfloat16 instructions uses them for the wide matmuls.

    Returns:
        An Optax gradient transformation.
    """
    matmul = mixed_precision.multiply_matrices if use_bfloat16 else jnp.matmul

    def init_state(params: Any) -> SoapState:
        return SoapState(jnp.zeros((), jnp.int32), jax.tree.map_with_path(_init_moments, params))

    def precondition_gradients(
        updates: Any, state: SoapState, params: Any = None, *, step: Any = None, **_: Any
    ) -> tuple[Any, SoapState]:
        step = state.update_count if step is None else step
        update_count = state.update_count + 1
        structure: Any
        gradients, structure = jax.tree.flatten(updates)
        moments = structure.flatten_up_to(state.moments)

        # These are conds because XLA hoists the work out of a loop of zero or one iterations.
        accumulate = functools.partial(_accumulate_covariances, matmul)
        covariances = jax.lax.cond(
            step % _COVARIANCE_PERIOD == 0,
            lambda previous: list(map(accumulate, gradients, previous)),
            list,
            [leaf.covariances for leaf in moments],
        )
        moments = jax.lax.cond(
            step % _BASIS_PERIOD == _FIRST_BASIS_STEP,
            lambda previous: [_update_bases(matmul, leaf) for leaf in previous],
            list,
            [
                leaf._replace(covariances=pair)
                for leaf, pair in zip(moments, covariances, strict=True)
            ],
        )
        apply_adam = functools.partial(_apply_adam, matmul, update_count)
        directions, moments = zip(*map(apply_adam, gradients, moments), strict=True)
        new_state = SoapState(update_count, structure.unflatten(moments))
        return structure.unflatten(directions), new_state

    return optax.GradientTransformationExtraArgs(init_state, precondition_gradients)


def _init_moments(path: Any, param: jax.Array) -> Moments:
    zeros = jnp.zeros_like(param)
    is_kernel = bool(path) and getattr(path[-1], "key", "") == "kernel"
    if not is_kernel or max(param.shape[-2:]) > _MAX_WIDTH:
        return Moments(zeros, zeros, (), ())
    bases = tuple(
        jnp.broadcast_to(jnp.eye(width), (*param.shape[:-2], width, width))
        for width in param.shape[-2:]
    )
    return Moments(zeros, zeros, tuple(map(jnp.zeros_like, bases)), bases)


def _apply_adam(
    matmul: _Matmul, update_count: jax.Array, gradient: jax.Array, moments: Moments
) -> tuple[jax.Array, Moments]:
    gradient = _change_basis(matmul, gradient, moments.bases)
    mean = _MEAN_DECAY * moments.mean + (1 - _MEAN_DECAY) * gradient
    square = _SQUARE_DECAY * moments.square + (1 - _SQUARE_DECAY) * gradient**2
    scale = jnp.sqrt(square / (1 - _SQUARE_DECAY**update_count)) + _EPS
    direction = mean / (1 - _MEAN_DECAY**update_count) / scale
    direction = _change_basis(matmul, direction, [basis.mT for basis in moments.bases])
    return direction, moments._replace(mean=mean, square=square)


def _accumulate_covariances(matmul: _Matmul, gradient: jax.Array, covariances: Any) -> Any:
    if not covariances:
        return covariances
    return (
        _COVARIANCE_DECAY * covariances[0] + matmul(gradient, gradient.mT),
        _COVARIANCE_DECAY * covariances[1] + matmul(gradient.mT, gradient),
    )


def _update_bases(matmul: _Matmul, moments: Moments) -> Moments:
    """Recomputes the eigenbases, and rotates both moments into them."""
    bases = tuple(map(_compute_eigenvectors, moments.covariances))
    rotations = [old.mT @ new for old, new in zip(moments.bases, bases, strict=True)]
    mean = _change_basis(matmul, moments.mean, rotations)
    square = _change_basis(matmul, moments.square, [rotation**2 for rotation in rotations])
    return Moments(mean, square, moments.covariances, bases)


def _compute_eigenvectors(covariance: jax.Array) -> jax.Array:
    scale = jnp.abs(covariance).max(axis=(-2, -1), keepdims=True) + 1e-30
    jitter = jnp.broadcast_to(1e-6 * jnp.eye(covariance.shape[-1]), covariance.shape)
    return jnp.linalg.eigh(covariance / scale + jitter)[1]


def _change_basis(matmul: _Matmul, array: jax.Array, bases: Any) -> jax.Array:
    return matmul(matmul(bases[0].mT, array), bases[1]) if bases else array
