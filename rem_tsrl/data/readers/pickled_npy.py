"""The TSRL paper's subsets: a dict of arrays pickled into a `.npy` file.

The pickle is parsed, never executed. The three NumPy globals that it may reference resolve to an
inert stub, and the arrays are rebuilt from their bytes.
"""

import io
import pickle
import pickletools
from typing import Any, BinaryIO, override

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import rows


class _NumpyStub:
    """Records the constructor arguments and state of a pickled array or dtype."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> type[_NumpyStub]:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct"):
            return _NumpyStub
        raise errors.InputError(f"its pickle references {module}.{name}, not a NumPy array")


def read_dataset(name: str, file: BinaryIO, options: DataOptions) -> Dataset:
    """Returns the episodes of a pickled dict of flat arrays.

    Args:
        name: The dataset's name in messages.
        file: The `.npy` file, open for binary reading.
        options: Passed to `rows.read_dataset`.
    """
    np.lib.format.read_magic(file)
    _, _, dtype = np.lib.format.read_array_header_1_0(file)
    elements = _parse_pickle(file.read()).state[-1] if dtype.hasobject else []
    if len(elements) != 1 or not isinstance(elements[0], dict):
        raise errors.InputError("it must hold one dict of arrays")
    arrays = _rebuild_arrays(elements[0])
    # Without timeouts, these are slices of the output of D4RL's `qlearning_dataset`.
    return rows.read_dataset(name, arrays, options, false_at_terminals="timeouts" not in arrays)


def _parse_pickle(content: bytes) -> Any:
    # The unpickler would allocate any frame size or memo index that a corrupt file declares.
    try:
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(content):
                raise ValueError(f"{opcode.name} {argument} exceeds the file size")
    except ValueError as error:
        raise errors.InputError(f"its pickle is truncated or corrupt: {error}") from None
    return _RestrictedUnpickler(io.BytesIO(content)).load()


def _rebuild_arrays(value: Any) -> Any:
    """Replaces each stub in nested dicts with its array, or with None if its dtype is object."""
    if isinstance(value, dict):
        return {key: _rebuild_arrays(child) for key, child in value.items()}
    if not isinstance(value, _NumpyStub):
        return value
    _, shape, dtype, fortran_order, content = value.state
    if not isinstance(content, bytes):
        return None
    byte_order = dtype.state[1]
    flat = np.frombuffer(content, np.dtype(byte_order + dtype.arguments[0]))
    return flat.reshape(shape, order="F" if fortran_order else "C")
