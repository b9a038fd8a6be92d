"""Translates a traced JAX function to an ONNX graph, for the primitives that policies use.

The policy itself is traced, so no network is described twice.
"""

import functools
import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.export
import jax.extend.core
import numpy as np
import onnx
from onnx import helper, numpy_helper

from rem_tsrl import errors

_OPSET, _IR_VERSION = 18, 8
_SAME_NAME = "abs add ceil cos div erf exp floor log max min mul neg pow sign sin sqrt sub tanh"
# The ONNX operator for each JAX primitive whose operands map to it one to one.
_ELEMENTWISE = {
    **{name: name.title() for name in _SAME_NAME.split()},
    **dict.fromkeys(["copy", "stop_gradient"], "Identity"),
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
}
# The parameter that holds the body of each call primitive. Their other parameters concern only
# placement, compilation and derivatives.
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "remat2", "checkpoint"], "jaxpr"),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}
# Parameters that do not affect a result beyond rounding, or that its shape and dtype imply.
_IGNORED_PARAMETERS = {
    *"accuracy precision sharding out_sharding weak_type".split(),
    *"dtype index_dtype new_dtype preferred_element_type new_sizes shape".split(),
}


class _Equation(NamedTuple):
    """A primitive's application. A translation pops each parameter that it implements."""

    name: str
    params: dict[str, Any]
    operands: list[Any]  # Both lists hold abstract values: a shape and a dtype.
    results: list[Any]

    def require(self, is_supported: bool, description: str) -> None:
        """Raises an error that names the unsupported feature, unless `is_supported`."""
        if not is_supported:
            raise errors.InputError(
                f"This policy uses {description}, which export cannot translate."
            )


def translate_function(
    function: Callable[..., Sequence[jax.Array]],
    inputs: dict[str, jax.ShapeDtypeStruct],
    output_names: list[str],
) -> onnx.ModelProto:
    """Traces a function with a symbolic batch size, and translates the trace.

    Args:
        function: A function from one batch for each of `inputs` to a sequence of batches.
        inputs: Each input's name, with the shape and dtype of one example.
        output_names: The name of each result.

    Returns:
        A model that takes any batch size.
    """
    (batch_size,) = jax.export.symbolic_shape("batch")
    batches = [spec.update(shape=(batch_size, *spec.shape)) for spec in inputs.values()]
    traced = jax.make_jaxpr(function)(*batches)
    builder = _GraphBuilder(batch_size, next(iter(inputs)))
    for result, name in zip(builder.add_jaxpr(traced, list(inputs)), output_names, strict=True):
        builder.nodes.append(helper.make_node("Identity", [result], [name]))

    nodes, used = [], set(output_names)
    for node in reversed(builder.nodes):  # Prunes the critics, targets and optimizer state.
        if node.output[0] in used:
            nodes.append(node)
            used.update(node.input)
    weights = [numpy_helper.from_array(v, k) for k, v in builder.constants.items() if k in used]
    input_ports = list(map(_describe_port, inputs, batches))
    output_ports = list(map(_describe_port, output_names, traced.out_avals))
    graph = helper.make_graph(nodes[::-1], "policy", input_ports, output_ports, weights)
    opset = helper.make_opsetid("", _OPSET)
    return helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)


def _convert_dtype(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _describe_port(name: str, value: Any) -> onnx.ValueInfoProto:
    shape = ["batch", *value.shape[1:]]
    return helper.make_tensor_value_info(name, _convert_dtype(value.dtype), shape)


class _GraphBuilder:
    """Collects nodes and constants. Values are passed around as their ONNX names.

    The method `_translate_NAME(equation, *operands)` translates the JAX primitive NAME.
    """

    def __init__(self, batch_size: Any, first_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self._batch_symbol, self._batch_size = batch_size, self.emit("Shape", first_input, end=1)

    def emit(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output. An input is a name, or else an int64 constant."""
        names = [name if isinstance(name, str) else self._add_sizes(name) for name in inputs]
        output = f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_jaxpr(self, traced: Any, arguments: list[str]) -> list[str]:
        """Translates every equation of a closed or open jaxpr, and returns its outputs."""
        jaxpr = getattr(traced, "jaxpr", traced)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            names[variable] = self._add_constant(value, variable.aval.dtype)

        def read_atom(atom: Any) -> str:
            is_literal = isinstance(atom, jax.extend.core.Literal)
            return self._add_constant(atom.val, atom.aval.dtype) if is_literal else names[atom]

        for source in jaxpr.eqns:
            types = ([atom.aval for atom in atoms] for atoms in (source.invars, source.outvars))
            equation = _Equation(source.primitive.name, dict(source.params), *types)
            result = self._add_equation(equation, list(map(read_atom, source.invars)))
            outputs = [result] if isinstance(result, str) else result
            names.update(zip(source.outvars, outputs, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _add_equation(self, equation: _Equation, operands: list[str]) -> str | list[str]:
        name = equation.name
        if name in _CALLS:
            return self.add_jaxpr(equation.params[_CALLS[name]], operands)
        if name == "device_put":
            return operands
        if name in _ELEMENTWISE:
            result = self.emit(_ELEMENTWISE[name], *operands)
        else:
            equation.require(hasattr(self, f"_translate_{name}"), name)
            result = getattr(self, f"_translate_{name}")(equation, *operands)
        for key, value in equation.params.items():
            equation.require(
                value is None or key in _IGNORED_PARAMETERS, f"{name} with {key}={value}"
            )
        return result

    def _add_constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def _add_sizes(self, sizes: Any) -> str:
        """Adds an integer, or a vector of integers and linear functions of the batch size."""
        if isinstance(sizes, int) or not any(map(jax.export.is_symbolic_dim, sizes)):
            return self._add_constant(sizes)
        pairs = [
            divmod(size, self._batch_symbol) if jax.export.is_symbolic_dim(size) else (0, size)
            for size in sizes
        ]
        factors, offsets = zip(*pairs, strict=True)
        if any(map(jax.export.is_symbolic_dim, factors + offsets)):
            raise errors.InputError(f"This policy mixes a batch's rows: it uses the sizes {sizes}.")
        return self.emit("Add", self.emit("Mul", self._batch_size, factors), offsets)

    def _add_scalar(self, equation: _Equation, value: float) -> str:
        return self._add_constant(value, equation.results[0].dtype)

    def _apply_padding(self, x: str, shape: Any, value: str, paddings: Sequence[Any]) -> str:
        """Pads each axis by `(low, high, interior)`, as `lax.pad` does. Negative amounts crop."""
        shape = list(shape)
        for axis, (_, _, interior) in enumerate(paddings):
            if (
                interior
            ):  # Adds `interior` values after each element, and crops the last ones below.
                x = self.emit(
                    "Pad", self.emit("Unsqueeze", x, [axis + 1]), [0, interior], value, [axis + 1]
                )
                shape[axis] *= interior + 1
                x = self.emit("Reshape", x, shape, allowzero=1)
        amounts = [low for low, _, _ in paddings] + [high - gap for _, high, gap in paddings]
        return self.emit("Pad", x, amounts, value) if any(amounts) else x

    def _translate_square(self, equation: _Equation, x: str) -> str:
        return self.emit("Mul", x, x)

    def _translate_integer_pow(self, equation: _Equation, x: str) -> str:
        return self.emit("Pow", x, self._add_scalar(equation, equation.params.pop("y")))

    def _translate_rsqrt(self, equation: _Equation, x: str) -> str:
        return self.emit("Reciprocal", self.emit("Sqrt", x))

    def _translate_expm1(self, equation: _Equation, x: str) -> str:
        return self.emit("Sub", self.emit("Exp", x), self._add_scalar(equation, 1))

    def _translate_log1p(self, equation: _Equation, x: str) -> str:
        return self.emit("Log", self.emit("Add", x, self._add_scalar(equation, 1)))

    def _translate_erfc(self, equation: _Equation, x: str) -> str:
        return self.emit("Sub", self._add_scalar(equation, 1), self.emit("Erf", x))

    def _translate_clamp(self, equation: _Equation, low: str, x: str, high: str) -> str:
        return self.emit("Min", self.emit("Max", x, low), high)

    def _translate_ne(self, equation: _Equation, x: str, y: str) -> str:
        return self.emit("Not", self.emit("Equal", x, y))

    def _translate_is_finite(self, equation: _Equation, x: str) -> str:
        return self.emit("Not", self.emit("Or", self.emit("IsNaN", x), self.emit("IsInf", x)))

    def _translate_and(self, equation: _Equation, *operands: str) -> str:
        prefix = "" if equation.results[0].dtype == bool else "Bitwise"
        return self.emit(prefix + equation.name.title(), *operands)

    _translate_or = _translate_xor = _translate_not = _translate_and

    def _translate_select_n(self, equation: _Equation, condition: str, *cases: str) -> str:
        equation.require(equation.operands[0].dtype == bool, "select_n with an integer selector")
        if equation.results[0].dtype != bool:
            return self.emit("Where", condition, cases[-1], cases[0])
        if_false = self.emit("And", self.emit("Not", condition), cases[0])  # Where takes no bools.
        return self.emit("Or", self.emit("And", condition, cases[-1]), if_false)

    def _translate_convert_element_type(self, equation: _Equation, x: str) -> str:
        return self.emit("Cast", x, to=_convert_dtype(equation.results[0].dtype))

    def _translate_reduce_sum(self, equation: _Equation, x: str, operator: str = "") -> str:
        operator = operator or equation.name.title().replace("_", "")
        return self.emit(
            operator, x, equation.params.pop("axes"), keepdims=0, noop_with_empty_axes=1
        )

    _translate_reduce_max = _translate_reduce_min = _translate_reduce_prod = _translate_reduce_sum

    def _translate_reduce_or(self, equation: _Equation, x: str) -> str:
        equation.require(equation.results[0].dtype == bool, f"{equation.name} on integers")
        flags = self.emit("Cast", x, to=onnx.TensorProto.FLOAT)
        count = self._translate_reduce_sum(equation, flags, "ReduceSum")
        return self._translate_convert_element_type(equation, count)

    def _translate_reduce_and(self, equation: _Equation, x: str) -> str:
        return self.emit("Not", self._translate_reduce_or(equation, self.emit("Not", x)))

    def _translate_argmax(self, equation: _Equation, x: str) -> str:
        operator = "ArgMax" if equation.name == "argmax" else "ArgMin"
        (axis,) = equation.params.pop("axes")
        index = self.emit(operator, x, axis=axis, keepdims=0)
        return self._translate_convert_element_type(equation, index)

    _translate_argmin = _translate_argmax

    def _translate_cumsum(self, equation: _Equation, x: str) -> str:
        axis, reverse = equation.params.pop("axis"), equation.params.pop("reverse")
        return self.emit("CumSum", x, axis, reverse=int(reverse))

    def _translate_concatenate(self, equation: _Equation, *arrays: str) -> str:
        return self.emit("Concat", *arrays, axis=equation.params.pop("dimension"))

    def _translate_stack(self, equation: _Equation, *arrays: str) -> str:
        axis = equation.params.pop("axis")
        return self.emit("Concat", *(self.emit("Unsqueeze", x, [axis]) for x in arrays), axis=axis)

    def _translate_unstack(self, equation: _Equation, x: str) -> list[str]:
        axis = equation.params.pop("axis")
        return [self.emit("Gather", x, index, axis=axis) for index in range(len(equation.results))]

    def _translate_split(self, equation: _Equation, x: str) -> list[str]:
        sizes, axis = equation.params.pop("sizes"), equation.params.pop("axis")
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.emit("Slice", x, [start], [end], [axis]) for start, end in bounds]

    def _translate_tile(self, equation: _Equation, x: str) -> str:
        return self.emit("Tile", x, equation.params.pop("reps"))

    def _translate_rev(self, equation: _Equation, x: str) -> str:
        for axis in equation.params.pop("dimensions"):
            x = self.emit("Slice", x, [-1], [np.iinfo(np.int64).min], [axis], [-1])
        return x

    def _translate_reshape(self, equation: _Equation, x: str) -> str:
        dimensions = equation.params.pop("dimensions")  # Those of `squeeze` only affect the shape.
        if dimensions and equation.name == "reshape":
            x = self.emit("Transpose", x, perm=dimensions)
        return self.emit("Reshape", x, equation.results[0].shape, allowzero=1)

    _translate_squeeze = _translate_reshape

    def _translate_transpose(self, equation: _Equation, x: str) -> str:
        return self.emit("Transpose", x, perm=equation.params.pop("permutation"))

    def _translate_pad(self, equation: _Equation, x: str, value: str) -> str:
        paddings = equation.params.pop("padding_config")
        return self._apply_padding(x, equation.operands[0].shape, value, paddings)

    def _translate_slice(self, equation: _Equation, x: str) -> str:
        starts, limits, strides = map(
            equation.params.pop, ["start_indices", "limit_indices", "strides"]
        )
        return self.emit(
            "Slice", x, starts, limits, range(len(starts)), strides or [1] * len(starts)
        )

    def _translate_dynamic_slice(self, equation: _Equation, x: str, *indices: str) -> str:
        """Clamps the start indices, as XLA does. Some JAX releases trace plain slicing as this."""
        sizes = equation.params.pop("slice_sizes")
        starts = self.emit("Concat", *(self.emit("Reshape", i, [1]) for i in indices), axis=0)
        starts = self.emit("Max", self.emit("Cast", starts, to=onnx.TensorProto.INT64), 0)
        starts = self.emit("Min", starts, self.emit("Sub", self.emit("Shape", x), sizes))
        return self.emit("Slice", x, starts, self.emit("Add", starts, sizes))

    def _translate_gather(self, equation: _Equation, x: str, indices: str) -> str:
        """Supports one slice, or indices into one axis, unless it may select a fill value."""
        numbers, shape = equation.params.pop("dimension_numbers"), equation.operands[0].shape
        sizes, axes = equation.params.pop("slice_sizes"), numbers.start_index_map
        can_fill = equation.params.pop("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
        del equation.params["unique_indices"], equation.params["indices_are_sorted"]
        indices = self.emit("Cast", indices, to=onnx.TensorProto.INT64)
        index_rank = equation.operands[1].ndim - 1  # The last axis holds one index for each axis.
        is_whole = all(sizes[i] == shape[i] for i in range(len(shape)) if i not in axes)
        equation.require(is_whole and not can_fill, "a general gather")
        if not (index_rank or numbers.collapsed_slice_dims):  # A `dynamic_slice` under `vmap`.
            starts = self.emit(
                "Min", self.emit("Max", indices, 0), [shape[i] - sizes[i] for i in axes]
            )
            return self.emit(
                "Slice", x, starts, self.emit("Add", starts, [sizes[i] for i in axes]), axes
            )
        axis, *other_axes = axes
        offset_dims = (*range(axis), *range(axis + index_rank, equation.results[0].ndim))
        equation.require(
            not other_axes and numbers[:2] == (offset_dims, (axis,)), "a general gather"
        )
        indices = self.emit("Squeeze", indices, [index_rank])
        return self.emit("Gather", x, self.emit("Clip", indices, 0, shape[axis] - 1), axis=axis)

    def _translate_dim_as_value(self, equation: _Equation) -> str:
        size = self.emit("Squeeze", [equation.params.pop("dim")])
        return self._translate_convert_element_type(equation, size)

    def _translate_iota(self, equation: _Equation) -> str:
        shape, axis = equation.results[0].shape, equation.params.pop("dimension")
        indices = self.emit("Range", 0, self.emit("Squeeze", [shape[axis]]), 1)
        indices = self.emit("Reshape", indices, [-1] + [1] * (len(shape) - axis - 1))
        return self._translate_convert_element_type(equation, self.emit("Expand", indices, shape))

    def _translate_broadcast_in_dim(self, equation: _Equation, x: str) -> str:
        shape, operand_axes = equation.results[0].shape, equation.params.pop("broadcast_dimensions")
        if new_axes := [axis for axis in range(len(shape)) if axis not in operand_axes]:
            x = self.emit("Unsqueeze", x, new_axes)
        return self.emit("Expand", x, shape)

    def _translate_dot_general(self, equation: _Equation, *operands: str) -> str:
        x, y = (self._translate_convert_element_type(equation, operand) for operand in operands)
        (x_summed, y_summed), (x_batch, y_batch) = equation.params.pop("dimension_numbers")
        x_rank, y_rank = (operand.ndim for operand in equation.operands)
        if y_rank == 2 and not x_batch and (*x_summed, *y_summed) == (x_rank - 1, 0):
            return self.emit("MatMul", x, y)
        left = string.ascii_lowercase[:x_rank]
        right = list(string.ascii_lowercase[x_rank : x_rank + y_rank])
        for i, j in zip([*x_summed, *x_batch], [*y_summed, *y_batch], strict=True):
            right[j] = left[i]
        free = [axis for axis in (*left, *right) if (axis in left) != (axis in right)]
        result = "".join([left[i] for i in x_batch] + free)
        return self.emit("Einsum", x, y, equation=f"{left},{''.join(right)}->{result}")

    def _translate_conv_general_dilated(self, equation: _Equation, *operands: str) -> str:
        x, kernel = (
            self._translate_convert_element_type(equation, operand) for operand in operands
        )
        pop = equation.params.pop
        equation.require(pop("batch_group_count") == 1, "a convolution with batch_group_count > 1")
        x_axes, kernel_axes, result_axes = pop("dimension_numbers")
        # Conv has no input dilation, which a transposed convolution needs, and no negative padding.
        paddings = [(0, 0, 0)] * len(x_axes)
        for axis, edges, dilation in zip(
            x_axes[2:], pop("padding"), pop("lhs_dilation"), strict=True
        ):
            paddings[axis] = (*edges, dilation - 1)
        x = self._apply_padding(
            x, equation.operands[0].shape, self._add_scalar(equation, 0), paddings
        )
        result = self.emit(
            "Conv",
            self.emit("Transpose", x, perm=x_axes),
            self.emit("Transpose", kernel, perm=kernel_axes),
            strides=pop("window_strides"),
            dilations=pop("rhs_dilation"),
            group=pop("feature_group_count"),
        )
        return self.emit("Transpose", result, perm=np.argsort(result_axes).tolist())

    def _translate_reduce_window_sum(self, equation: _Equation, x: str) -> str:
        """Pools one axis at a time, by combining a strided slice for each offset in the window."""
        pop, reduction = equation.params.pop, equation.name.removeprefix("reduce_window_")
        operator, identity = {"sum": ("Add", 0), "max": ("Max", -np.inf), "min": ("Min", np.inf)}[
            reduction
        ]
        equation.require(equation.results[0].dtype.kind == "f", f"{equation.name} on integers")
        paddings = [(*e, d - 1) for e, d in zip(pop("padding"), pop("base_dilation"), strict=True)]
        padding_value = self._add_scalar(equation, identity)
        x = self._apply_padding(x, equation.operands[0].shape, padding_value, paddings)
        windows = zip(
            *map(pop, ["window_dimensions", "window_strides", "window_dilation"]), strict=True
        )
        for axis, (size, stride, dilation) in enumerate(windows):
            span = (equation.results[0].shape[axis] - 1) * stride + 1
            starts = range(0, size * dilation, dilation)
            slices = [self.emit("Slice", x, [i], [i + span], [axis], [stride]) for i in starts]
            x = functools.reduce(functools.partial(self.emit, operator), slices)
        return x

    _translate_reduce_window_max = _translate_reduce_window_min = _translate_reduce_window_sum
