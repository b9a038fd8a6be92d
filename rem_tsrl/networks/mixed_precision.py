"""Matmuls in bfloat16 on a CPU, where XLA ignores a precision flag and undoes a plain cast."""

import pathlib
from typing import Any

import jax
import jax.numpy as jnp

_HAS_JAX_SUPPORT = jax.__version_info__ >= (0, 10)  # Earlier, some bfloat16 matmuls fail on a CPU.
_CPU_INFO = pathlib.Path("/proc/cpuinfo")
# Without native instructions, bfloat16 is half as fast as float32.
_HAS_INSTRUCTIONS = _CPU_INFO.exists() and "bf16" in _CPU_INFO.read_text()
_MIN_WIDTH = 128


def is_available() -> bool:
    """Returns whether the backend is a CPU that supports bfloat16. Accelerators need no help.

    It is false under `jax.default_matmul_precision("highest")`.
    """
    if jax.config.jax_default_matmul_precision == "highest":
        return False
    return _HAS_JAX_SUPPORT and _HAS_INSTRUCTIONS and jax.default_backend() == "cpu"


def is_faster(*dimensions: int) -> bool:
    """Returns whether bfloat16 speeds up a matmul on this backend.

    Args:
        *dimensions: The matmul's dimensions.
    """
    return is_available() and min(dimensions) >= _MIN_WIDTH


def pack_bfloat16(array: jax.Array) -> jax.Array:
    """Rounds to bfloat16 and stores the bits as uint16, which XLA can pad and slice unwidened.

    Args:
        array: A float32 array of any shape.

    Returns:
        A uint16 array of the same shape.
    """
    return _copy_row_major(_round_to_bits(array))


def multiply_packed(left: jax.Array, right: jax.Array, axis: int = 0) -> jax.Array:
    """Multiplies float32 arrays, or results of `pack_bfloat16`, and accumulates in float32.

    Args:
        left: Shape (..., k).
        right: Shape (k, n), or (n, k) if `axis` is 1.
        axis: The contracted axis of `right`.

    Returns:
        The float32 product, shape (..., n).
    """
    left, right = (x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x for x in (left, right))
    dimensions = ((left.ndim - 1,), (axis,)), ((), ())
    return jax.lax.dot_general(left, right, dimensions, preferred_element_type=jnp.float32)


@jax.custom_vjp
def apply_kernel(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes `inputs @ kernel` and its reverse-mode derivatives in bfloat16.

    Args:
        inputs: Shape (..., k).
        kernel: Shape (k, n).

    Returns:
        The float32 product, shape (..., n).
    """
    return _run_forward(inputs, kernel)[0]


def multiply_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
    """Computes `left @ right`, in bfloat16 where that is faster.

    Args:
        left: Shape (..., m, k).
        right: Shape (..., k, n).

    Returns:
        The float32 product, shape (..., m, n).
    """
    if not is_faster(*left.shape[-2:], right.shape[-1]):
        return left @ right
    multiply = jnp.vectorize(multiply_packed, signature="(m,k),(k,n)->(m,n)")
    return multiply(pack_bfloat16(left), pack_bfloat16(right))


def _round_to_bits(array: jax.Array) -> jax.Array:
    """Rounds float32 to the nearest bfloat16 in integer arithmetic, which XLA does not undo."""
    return ((array.view(jnp.uint32) + 0x8000) >> 16).astype(jnp.uint16)


def _copy_row_major(array: jax.Array) -> jax.Array:
    """Keeps XLA from folding a transpose into a matmul, which would then go back to float32."""
    return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)


def _run_forward(inputs: jax.Array, kernel: jax.Array) -> Any:
    packed_kernel = _round_to_bits(kernel)
    return multiply_packed(_round_to_bits(inputs), packed_kernel), (inputs, packed_kernel)


def _run_backward(residuals: Any, cotangent: jax.Array) -> Any:
    inputs, packed_kernel = residuals
    cotangent = _round_to_bits(cotangent)
    columns = _round_to_bits(_copy_row_major(inputs.reshape(-1, inputs.shape[-1]).T))
    return (
        multiply_packed(cotangent, packed_kernel, axis=1),
        multiply_packed(columns, cotangent.reshape(columns.shape[1], -1)),
    )


apply_kernel.defvjp(_run_forward, _run_backward)
