"""Converts observations and actions between the forms that users hold and the stored form.

Stored observations are one float32 matrix of all parts concatenated, or a single image, or else a
structured array whose fields are that matrix and each image. Stored actions are an int32 index for
one discrete column, and otherwise a float32 matrix. Readers, environments and policies use this.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data.images import EncodedImages
from rem_tsrl.specs import Part, Task

MAX_DISCRETE_LEVELS = 20  # An integer column with more distinct values is continuous.
_MAX_MATRIX_SIZE = 64  # A named part with at most this many elements is not an image.
_BINARY_LABELS = [{"on", "off"}, {"true", "false"}, {"yes", "no"}]

Parts = tuple[Part, ...]


def flatten_mapping(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested mappings by path, such as "arm/position", in sorted order.

    Args:
        tree: Nested mappings. Anything else is one leaf, whose path is empty.
        prefix: The path of `tree`, with a trailing slash.
    """
    if not isinstance(tree, Mapping):
        return {prefix.rstrip("/"): tree}
    subtrees = (flatten_mapping(tree[key], f"{prefix}{key}/") for key in sorted(tree))
    return {path: leaf for subtree in subtrees for path, leaf in subtree.items()}


def flatten_rows(values: np.ndarray) -> np.ndarray:
    """Returns a (rows, columns) matrix, even if there are no rows.

    Args:
        values: A (rows, ...) array.
    """
    return values.reshape(len(values), math.prod(values.shape[1:]))


def select_paths(paths: list[str], keys: tuple[str, ...], flag: str) -> list[str]:
    """Returns the paths that equal, or are nested under, one of `keys`.

    Args:
        paths: The paths of all leaves.
        keys: The user's selection. If it is empty, or there is one plain array, all are selected.
        flag: The name of the option in errors.
    """
    keys = () if paths == [""] else keys
    selected = [] if keys else paths
    for key in keys:
        if not (matches := [path for path in paths if f"{path}/".startswith(f"{key}/")]):
            raise errors.create_unknown_name_error(f"key in --{flag}", key, paths)
        selected += matches
    if not selected:
        raise errors.InputError(f"there are no numbers for --{flag} to choose from")
    return selected


def infer_observation_part(name: str, shape: tuple[int, ...], dtype: Any) -> Part:
    """Returns an image part or a vector part, for a source that states only a shape and a type.

    Args:
        name: The part's name.
        shape: The shape of one step's value.
        dtype: Its NumPy type.
    """
    dtype, image = np.dtype(dtype), Part(name, "picture", tuple(shape))
    is_large = image.size > _MAX_MATRIX_SIZE
    has_channels = len(shape) == 3 and (is_large or not name)
    is_grayscale = len(shape) == 2 and dtype == np.uint8 and is_large
    if (has_channels or is_grayscale) and min(image.frame_shape[:2]) > 2:
        return image._replace(dtype=dtype.name if dtype in (np.uint8, np.bool_) else "float32")
    return image._replace(kind="vector")


def infer_action_part(name: str, shape: tuple[int, ...], dtype: Any) -> Part:
    """Returns a binary part for booleans, a label for one integer, or else a continuous part.

    Args:
        name: The part's name.
        shape: The shape of one step's value.
        dtype: Its NumPy type.
    """
    part, type_code = Part(name, "continuous", tuple(shape)), np.dtype(dtype).kind
    if type_code == "b":
        return create_labelled_part(name, (False, True), part.shape)
    return part._replace(kind="label") if type_code in "iu" and part.size == 1 else part


def convert_space(name: str, space: Mapping[str, Any], *, action: bool) -> Part:
    """Returns the part of a Gymnasium space that is not a container.

    Args:
        name: The part's name.
        space: The space, as Minari serializes it.
        action: Whether it is an action space.
    """
    if space["type"] == "Box":
        infer_part = infer_action_part if action else infer_observation_part
        return infer_part(name, tuple(space["shape"]), space.get("dtype", "float32"))
    if space["type"] == "MultiBinary":
        shape = tuple(np.atleast_1d(space["n"]).tolist())
        return create_labelled_part(name, (0, 1), shape) if action else Part(name, "vector", shape)
    if space["type"] not in ("Discrete", "MultiDiscrete"):
        raise errors.InputError(f"a space of type {space['type']} cannot be learnt from")
    start, count = np.array(space.get("start", 0)), np.array(space.get("nvec", space.get("n")))
    labels = range(min(start.min(), 0), (start + count).max())
    if not action and len(labels) > specs.MAX_LABELS:
        return Part(name, "vector", count.shape)
    part = create_labelled_part(name, labels, count.shape)
    return part._replace(kind="label" if action else "category")


def create_labelled_part(name: str, labels: Any, shape: tuple[int, ...] = ()) -> Part:
    """Returns a discrete action part, which is binary if its labels are a pair such as on and off.

    Args:
        name: The part's name.
        labels: Its possible values, at most `specs.MAX_LABELS`.
        shape: The shape of one step's value.
    """
    if len(labels) > specs.MAX_LABELS:
        raise errors.InputError(
            f"{name or 'the array'} has {len(labels):,} different values, "
            f"and the limit is {specs.MAX_LABELS:,}"
        )
    is_binary = {str(x).casefold() for x in labels} in _BINARY_LABELS or tuple(labels) == (0, 1)
    return Part(name, "switch" if is_binary else "label", shape, tuple(labels))


def describe_observations(arrays: Mapping[str, np.ndarray]) -> Parts:
    """Returns the observation parts of a whole dataset. Text is categorical.

    Args:
        arrays: A (rows, ...) array for each part, by name.
    """

    def infer_part(name: str, values: np.ndarray) -> Part:
        if values.dtype.kind not in "OU":
            return infer_observation_part(name, values.shape[1:], values.dtype)
        part = create_labelled_part(name, np.unique(values).tolist(), values.shape[1:])
        return part._replace(kind="category")

    return tuple(map(infer_part, arrays, arrays.values()))


def describe_actions(arrays: Mapping[str, np.ndarray], action_type: str = "") -> Parts:
    """Returns the action parts of a whole dataset. Among several columns, 0 and 1 are binary.

    Args:
        arrays: A (rows, ...) array for each part, by name.
        action_type: "continuous" makes every part continuous.
    """
    if action_type == "continuous":
        return tuple(Part(name, "continuous", values.shape[1:]) for name, values in arrays.items())
    if "" not in arrays:
        return tuple(map(_infer_part_from_values, arrays, arrays.values()))
    matrix, shape = flatten_rows(arrays[""]), arrays[""].shape[1:]
    if matrix.shape[1] == 1 and matrix.dtype.kind not in "OU":
        return (infer_action_part("", shape, matrix.dtype),)
    columns = tuple(_infer_part_from_values("", column) for column in matrix.T)
    return columns if any(part.labels for part in columns) else (Part("", "continuous", shape),)


def _infer_part_from_values(name: str, values: np.ndarray) -> Part:
    type_code, shape = values.dtype.kind, values.shape[1:]
    if type_code == "b":
        return infer_action_part(name, shape, bool)
    if type_code != "f" or ((values == 0) | (values == 1)).all():
        labels = np.unique(values).tolist()
        has_few_levels = (
            len(labels) == 2 if type_code == "f" else len(labels) <= MAX_DISCRETE_LEVELS
        )
        if type_code in "OU" or has_few_levels:
            return create_labelled_part(name, labels, shape)
    return Part(name, "continuous", shape)


def pack_observations(task: Task, values: Any, *, lenient: bool = False) -> Any:
    """Returns observations in the stored form.

    Args:
        task: The task.
        values: A dict of (rows, ...) parts, an array of the only part, or the stored form.
        lenient: Whether an unknown label becomes NaN, instead of raising `InputError`.
    """
    if isinstance(values, EncodedImages) and task.images:
        return values
    if not isinstance(values, Mapping):
        values = np.asarray(values)
        if len(task.field_shapes) > 1 and values.dtype == _create_record_dtype(task):
            return values
        if len(task.observations) > 1 and not task.images:
            return _encode_matrix(task.vectors, values, "observations", lenient)
    arrays = _match_parts(task.observations, values, "observations")
    fields = [_convert_image(part, arrays[part]) for part in task.images]
    if task.vectors:
        fields.insert(0, _encode_parts(task.vectors, arrays, "observations", lenient))
    return pack_fields(task, fields)


def pack_fields(task: Task, fields: list[Any]) -> Any:
    """Returns stored observations. It is the inverse of `split_fields`.

    Args:
        task: The task.
        fields: A (rows, ...) array for each of `task.field_shapes`.
    """
    if len(fields) == 1:
        return fields[0]
    _check_row_counts(fields, "observations")
    packed = np.empty(len(fields[0]), _create_record_dtype(task))
    for name, field in zip(packed.dtype.names or (), fields, strict=True):
        packed[name] = np.asarray(field).reshape(packed[name].shape)
    return packed


def pack_actions(task: Task, values: Any, *, lenient: bool = False) -> np.ndarray:
    """Returns stored actions: (rows,) int32 for a discrete task, or else (rows, columns) float32.

    Args:
        task: The task.
        values: A dict of (rows, ...) parts, or an array of all columns, with the source's labels.
        lenient: Whether an unknown label becomes NaN. The result is then always a float32 matrix.
    """
    if isinstance(values, Mapping) or len(task.actions) == 1:
        arrays = _match_parts(task.actions, values, "actions")
        matrix = _encode_parts(task.actions, arrays, "actions", lenient)
    else:
        values = values if isinstance(values, np.ndarray) else np.array(values, object)
        matrix = _encode_matrix(task.actions, flatten_rows(values), "actions", lenient)
    if lenient or not task.discrete:
        return matrix
    return matrix[:, 0].clip(-(2**30), 2**30).astype(np.int32)


def split_fields(observations: Any) -> list[Any]:
    """Returns a (rows, ...) array for each of `Task.field_shapes`.

    Args:
        observations: Stored observations.
    """
    return [observations[name] for name in observations.dtype.names or ()] or [observations]


def unpack_observations(task: Task, observations: Any) -> dict[str, Any]:
    """Returns each part's (rows, ...) values by name, with the source's shapes and labels.

    Args:
        task: The task.
        observations: Stored observations.
    """
    fields = [np.asarray(field) for field in split_fields(observations)]
    arrays = dict(_decode_matrix(task.vectors, fields.pop(0))) if task.vectors else {}
    for part, frames in zip(task.images, fields, strict=True):
        frames = np.moveaxis(frames, -1, 1) if part.channels_first else frames
        arrays[part.name] = frames.reshape(-1, *part.shape)
    return arrays


def unpack_actions(task: Task, actions: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Returns each part's name and (rows, ...) values, with the source's shapes and labels.

    Args:
        task: The task.
        actions: (rows,) or (rows, columns) stored actions.
    """
    return _decode_matrix(task.actions, flatten_rows(actions))


def decode_stored_actions(
    task: Task, actions: np.ndarray, *, decode_text: bool = True
) -> np.ndarray:
    """Returns one (rows,) or (rows, columns) array with the source's labels.

    Args:
        task: The task.
        actions: (rows,) or (rows, columns) stored actions.
        decode_text: Whether to decode text labels. If not, they remain indices.
    """
    first = task.actions[0]
    is_index = task.discrete and first.kind == "label" and first.has_index_labels
    if is_index or not any(task.action_levels):
        return actions
    parts = tuple(
        part._replace(labels=()) if not decode_text and str in map(type, part.labels) else part
        for part in task.actions
    )
    columns = [flatten_rows(values) for _, values in _decode_matrix(parts, flatten_rows(actions))]
    if task.discrete:
        return columns[0][:, 0]
    type_codes = {column.dtype.kind for column in columns}
    if "U" in type_codes and len(type_codes) > 1:
        return np.hstack(columns, dtype=object)
    return np.hstack(columns, dtype=np.float32 if "f" in type_codes else None)


def _create_record_dtype(task: Task) -> np.dtype:
    fields = [(specs.VECTOR, "float32", task.field_shapes[0])] if task.vectors else []
    return np.dtype(fields + [(part.name, part.dtype, part.frame_shape) for part in task.images])


def _match_parts(parts: Parts, values: Any, role: str) -> dict[Part, Any]:
    """Finds each part's array in nested mappings, by its exact name or else ignoring case."""
    leaves = flatten_mapping(values)
    folded = {name.casefold(): leaf for name, leaf in leaves.items()}
    if len(parts) == 1 and "" in leaves:
        return {parts[0]: leaves[""]}
    if missing := [part.name for part in parts if part.name.casefold() not in folded]:
        expected = f"a dict with {missing}" if all(missing) else "one array"
        actual = "one array" if "" in leaves else f"a dict with {list(folded)}"
        raise errors.InputError(f"{role} must be {expected}, not {actual}")
    return {part: leaves.get(part.name, folded[part.name.casefold()]) for part in parts}


def _convert_image(part: Part, values: Any) -> np.ndarray:
    values = np.asarray(values)
    grayscale_shape = part.frame_shape[:2] if part.frame_shape[2] == 1 else None
    shapes = part.shape, part.frame_shape, grayscale_shape
    if values.shape[1:] not in shapes or values.dtype.kind not in "fiub":
        raise _create_shape_error(part.name or "observations", part.shape, values)
    if part.channels_first and values.shape[1:] == part.shape:
        values = np.moveaxis(values, 1, -1)
    with np.errstate(all="ignore"):
        stored = values.astype(part.dtype, copy=False)
    if part.dtype not in ("float32", values.dtype) and not (
        np.array_equal(stored, values) and (values.max(initial=0) != 1 or part.dtype == "bool")
    ):
        raise errors.InputError(
            f"the dataset held {part.name or 'its images'} as {part.dtype}, but these are "
            f"{values.dtype} from {values.min():g} to {values.max():g}. Give them unscaled"
        )
    return stored


def _encode_part(part: Part, values: Any, role: str, lenient: bool = False) -> np.ndarray:
    """Returns a (rows, part.size) float32 matrix of numbers, or of the indices of labels."""
    values, name = np.asarray(values), part.name or role
    is_scalar = values.ndim == part.size == 1
    if not (is_scalar or values.ndim and values.shape[1:] in (part.shape, (part.size,))):
        raise _create_shape_error(name, part.shape, values)
    if not part.labels:
        # An overflow is later refused as not finite.
        with contextlib.suppress(TypeError, ValueError), np.errstate(over="ignore"):
            if values.dtype.kind in "fiubO":
                return flatten_rows(values).astype(np.float32, copy=False)
        raise _create_shape_error(name, part.shape, values)
    index_by_label = {label: index for index, label in enumerate(part.labels)}
    labels = values.ravel().tolist()
    indices = np.array([index_by_label.get(label, np.nan) for label in labels], np.float32)
    if not lenient and np.isnan(indices).any():
        label, known = (
            labels[np.isnan(indices).argmax()],
            specs.format_list([*map(repr, part.labels)]),
        )
        raise errors.InputError(f"{name} holds {label!r}, which is not among {known}")
    return indices.reshape(len(values), part.size)


def _encode_parts(
    parts: Parts, arrays: dict[Part, Any], role: str, lenient: bool = False
) -> np.ndarray:
    blocks = [_encode_part(part, arrays[part], role, lenient) for part in parts]
    _check_row_counts(blocks, role)
    return blocks[0] if len(blocks) == 1 else np.hstack(blocks)


def _encode_matrix(
    parts: Parts, matrix: np.ndarray, role: str, lenient: bool = False
) -> np.ndarray:
    """Encodes all parts from one matrix. In numeric observations, a category is its index."""
    combined = Part("", "vector", (sum(part.size for part in parts),))
    if matrix.shape[1:] != combined.shape or not any(part.labels for part in parts):
        return _encode_part(combined, matrix, role)
    if role == "observations" and matrix.dtype.kind in "fiub":
        parts = tuple(part._replace(labels=tuple(range(len(part.labels)))) for part in parts)
    blocks = _split_matrix(parts, matrix)
    return np.hstack([_encode_part(part, block, role, lenient) for part, block in blocks])


def _decode_matrix(parts: Parts, matrix: np.ndarray) -> list[tuple[str, np.ndarray]]:
    decoded = []
    for part, block in _split_matrix(parts, matrix):
        values = np.asarray(part.labels)[np.nan_to_num(block).astype(int)] if part.labels else block
        decoded.append((part.name, values.reshape(len(values), *part.shape)))
    return decoded


def _split_matrix(parts: Parts, matrix: np.ndarray) -> list[tuple[Part, np.ndarray]]:
    blocks = np.split(matrix, np.cumsum([part.size for part in parts[:-1]], dtype=int), axis=1)
    return list(zip(parts, blocks, strict=True))


def _check_row_counts(arrays: list[np.ndarray], role: str) -> None:
    if len(row_counts := set(map(len, arrays))) > 1:
        raise errors.InputError(f"the parts of the {role} have {sorted(row_counts)} rows")


def _create_shape_error(name: str, shape: tuple[int, ...], values: np.ndarray) -> errors.InputError:
    expected = ", ".join(["batch", *map(str, shape)])
    return errors.InputError(
        f"{name} must be numbers of shape ({expected}), not {values.dtype} {values.shape}"
    )
