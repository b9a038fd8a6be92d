"""Runs an ONNX file as a controller with `start` and `step`."""

import dataclasses
import json
import math
import os
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import parts

_ACTION_MASK = "action_mask"
_TENSOR_TYPES = {"float": "float32", "double": "float64"}  # NumPy names the others as ONNX does.


class OnnxController:
    """A model whose first input is the observations, and whose first output is the actions.

    A second input is a memory, which starts as zeros and is replaced by the second output. The
    metadata that `export` writes selects columns by name, and translates labels.

    Args:
        path: The .onnx file.
        task: The dataset's task.
    """

    def __init__(self, path: str, task: specs.Task) -> None:
        runtime = errors.import_optional("onnxruntime", extra="onnx")
        if not os.path.isfile(path):
            raise errors.InputError(f"{path} does not exist.")
        try:
            self._session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions share no base class.
            raise errors.InputError(f"onnxruntime cannot load {path}: {error}") from error
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._inputs = [port for port in inputs if port.name != _ACTION_MASK]
        self._has_action_mask = len(inputs) > len(self._inputs)
        if not 1 <= len(self._inputs) <= min(len(outputs), 2):
            raise errors.InputError(
                f"{path} has the inputs {[port.name for port in self._inputs]} and the outputs "
                f"{[port.name for port in outputs]}. It must map observations to actions, or "
                "observations and a memory to actions and the next memory."
            )
        self._output_names = [port.name for port in outputs[: len(self._inputs)]]
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._is_exported = "policy_checksum" in metadata or "action_low" in metadata
        self._path, self._task = path, task
        self._observations = self._read_parts(metadata, "observation", task.observations)
        actions = self._read_parts(metadata, "action", task.actions)
        if "action_labels" in metadata:
            actions = (actions[0]._replace(labels=tuple(json.loads(metadata["action_labels"]))),)
        self._model_task = dataclasses.replace(task, actions=actions)
        self._check_columns(json.loads(metadata.get("unused_observations", "[]")))

    def start(self, episodes: int) -> np.ndarray | None:
        """Returns zeros in the shape of the memory input, or None if there is none.

        Args:
            episodes: The number of episodes that run in parallel.
        """
        return np.zeros((episodes, *self._inputs[1].shape[1:])) if self._inputs[1:] else None

    def step(
        self, observations: Any, memory: Any, last_actions: Any, action_mask: Any
    ) -> tuple[Any, Any]:
        """Returns the actions in the dataset's layout and labels, and the next memory.

        Args:
            observations: A batch as `controllers.format_observations` returns it.
            memory: The result of `start` or of the previous step.
            last_actions: The applied actions, or None. Only an exported policy has a use for them.
            action_mask: The allowed actions, (batch, actions), or None if all are.
        """
        rows = self._select_columns(observations)
        if self._is_exported and memory is not None and last_actions is not None:
            applied = self._convert_actions(last_actions, self._task, self._model_task)
            stored = parts.pack_actions(self._model_task, applied, lenient=True)
            memory = np.hstack([memory[:, : -stored.shape[1]], stored])
        actions, *next_memory = self._run_model([rows, memory][: len(self._inputs)], action_mask)
        if self._is_exported:
            actions = parts.decode_stored_actions(self._model_task, actions)
            actions = self._convert_actions(actions, self._model_task, self._task)
        return actions, next_memory[0] if next_memory else None

    def _read_parts(self, metadata: Any, role: str, default: parts.Parts) -> parts.Parts:
        """Returns the model's parts, which are the dataset's where the metadata states none."""
        if described := json.loads(metadata.get(f"{role}_parts", "[]")):
            return tuple(
                specs.Part(**part | {key: tuple(part[key]) for key in ("shape", "labels")})
                for part in described
            )
        names = json.loads(metadata.get(f"{role}_names", "[]"))
        if not (names and default[0].name):
            return default
        by_name = {part.name.casefold(): part for part in default}
        return tuple(by_name.get(name.casefold(), specs.Part(name, "vector")) for name in names)

    def _check_columns(self, unused: list[str]) -> None:
        task = self._task
        for required, present in [
            ([part for part in self._observations if part.name not in unused], task.observations),
            (self._model_task.actions, task.actions),
        ]:
            names = {part.name.casefold() for part in present}
            missing = [part.name for part in required if part.name.casefold() not in names]
            if missing and all(missing) and present[0].name:
                raise errors.InputError(f"{self._path} needs {missing}. The dataset has {task}.")
        shape, size = self._inputs[0].shape[1:], sum(part.size for part in self._observations)
        if all(isinstance(length, int) for length in shape) and math.prod(shape) != size:
            raise errors.InputError(
                f"{self._path} takes {math.prod(shape)} numbers for each observation, but the "
                f"dataset has {size}: {specs.format_list(task.observations)}."
            )

    def _select_columns(self, observations: Any) -> np.ndarray:
        """Returns the model's parts side by side, (batch, numbers)."""
        source = self._task.observations
        if isinstance(observations, dict):
            observations = np.hstack([parts.flatten_rows(observations[p.name]) for p in source])
        rows = parts.flatten_rows(observations)
        if not self._is_exported:
            return rows
        blocks = np.split(rows, np.cumsum([part.size for part in source[:-1]], dtype=int), axis=1)
        pairs = list(zip(source, blocks, strict=True))
        if source[0].name and self._observations[0].name:
            by_name = {part.name.casefold(): (part, block) for part, block in pairs}
            pairs = [
                by_name.get(part.name.casefold(), (part, np.zeros((len(rows), part.size))))
                for part in self._observations
            ]
        elif len(source) != len(self._observations):
            return rows
        return np.hstack(
            [
                _convert_labels(*pair, target)
                for pair, target in zip(pairs, self._observations, strict=True)
            ]
        )

    def _convert_actions(self, actions: Any, source: specs.Task, target: specs.Task) -> Any:
        """Returns a dict where both sides name their columns, as their order may differ."""
        if not (source.actions[0].name and target.actions[0].name):
            return actions
        return dict(parts.unpack_actions(source, parts.pack_actions(source, actions)))

    def _run_model(self, arrays: list[np.ndarray], action_mask: Any) -> list[np.ndarray]:
        """Runs the whole batch at once, or row by row if the model's batch size is fixed at 1."""
        inputs = {}
        for port, array in zip(self._inputs, arrays, strict=True):
            type_name = port.type.removeprefix("tensor(").removesuffix(")")
            shape = [length if isinstance(length, int) else -1 for length in port.shape[1:]]
            array = array.astype(_TENSOR_TYPES.get(type_name, type_name))
            inputs[port.name] = array.reshape(len(array), *shape)
        if self._has_action_mask:
            shape = [len(arrays[0]), sum(self._model_task.action_levels)]
            inputs[_ACTION_MASK] = np.ones(shape, bool) if action_mask is None else action_mask
        if self._inputs[0].shape[0] != 1:
            return list(self._session.run(self._output_names, inputs))
        outputs = [
            self._session.run(self._output_names, {k: v[row, None] for k, v in inputs.items()})
            for row in range(len(arrays[0]))
        ]
        return list(map(np.concatenate, zip(*outputs, strict=True)))


def _convert_labels(source: specs.Part, values: np.ndarray, target: specs.Part) -> np.ndarray:
    """Returns indices among `target`'s labels, with NaN for a label that it lacks."""
    if not target.labels:
        return values
    labels = values.ravel().tolist()
    if str in map(type, source.labels):
        labels = [source.labels[int(index)] for index in labels]
    indices = {label: index for index, label in enumerate(target.labels)}
    return np.reshape([indices.get(label, np.nan) for label in labels], values.shape)
