"""Checks that an ONNX model computes what its policy computes, by running both."""

import dataclasses
import math
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import parts
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment.policy import Policy

_MAX_GENERATED_ROWS, _MAX_GENERATED_ELEMENTS = 64, 200_000
_TOLERANCE = 1e-3  # Of a continuous action's range.
_MONITOR_SCALE = 10.0  # Its sums amplify rounding, where a model's errors are small.
_MAX_MISMATCH_FRACTION = 0.02  # Rounding can change a discrete action where two scores tie.


def verify_model(model: bytes, policy: Policy, sample: np.ndarray | None) -> None:
    """Raises `InputError` unless a model's outputs match the policy's in onnxruntime.

    Args:
        model: The serialized ONNX model.
        policy: The policy that it was translated from.
        sample: Stored observations from the dataset, (rows, ...), or None. Rows that are drawn
            from the normalizer's ranges are always checked too.
    """
    runtime = errors.import_optional("onnxruntime", extra="onnx")
    try:
        session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no base class.
        raise errors.InputError(f"onnxruntime cannot load the exported policy: {error}") from error
    task, observations = policy.task, _generate_observations(policy.task, policy.normalizer)
    if sample is not None:
        observations = np.concatenate([sample, observations.reshape(-1, *sample.shape[1:])])
    port = session.get_inputs()[0]
    rows = _flatten_observations(task, observations).reshape(-1, *port.shape[1:])
    rows = rows.astype(np.uint8 if "uint8" in port.type else np.float32)
    widths = np.full(len(task.action_levels), 0.0)
    widths[np.equal(task.action_levels, 0)] = (
        policy.normalizer.action_high - policy.normalizer.action_low
    )
    memory, row_matches = policy.start(len(rows)), []
    input_names, rng = [port.name for port in session.get_inputs()], np.random.default_rng(0)
    has_mask = "action_mask" in input_names
    memory_scales = np.full(memory.shape[1], widths.max())
    if policy.monitor:
        memory_scales[: policy.monitor.state_size] = _MONITOR_SCALE
    # Each row's history fills with the rows before it.
    monitor_length = policy.monitor.task.history + 1 if policy.monitor else 0
    for step in range(max(task.memory_length, monitor_length) + 1):
        mask = rng.random((len(rows), sum(task.action_levels))) < 0.7 if has_mask else None
        arrays = {
            "observations": np.roll(rows, -step, axis=0),
            "memory": memory,
            "action_mask": mask,
        }
        inputs = {name: arrays[name] for name in input_names}
        actions, *next_memory, in_data = session.run(None, inputs)
        stored = np.roll(observations, -step, axis=0)
        expected_actions, memory, expected_in_data = policy.run_step(stored, memory, None, mask)
        pairs = [(actions, expected_actions, widths), (in_data, expected_in_data, 0)]
        pairs += [(values, memory, memory_scales) for values in next_memory]
        row_matches.append(np.all([_compare_rows(*pair) for pair in pairs], axis=0))
    if (mismatch_fraction := 1 - np.mean(row_matches)) > _MAX_MISMATCH_FRACTION:
        raise errors.InputError(
            f"The exported model differs from the policy on {mismatch_fraction:.0%} of test rows, "
            "so no file was written. An operation of this policy is not translated correctly."
        )


def _compare_rows(actual: np.ndarray, expected: np.ndarray, scale: Any) -> np.ndarray:
    actual, expected = (parts.flatten_rows(values).astype(float) for values in (actual, expected))
    return np.isclose(actual, expected, rtol=1e-6, atol=_TOLERANCE * scale).all(axis=1)


def _generate_observations(task: specs.Task, normalizer: Normalizer) -> np.ndarray:
    """Draws stored observations within the dataset's ranges. One row has a missing reading."""
    rng, fields = np.random.default_rng(0), []
    row_elements = sum(map(math.prod, task.field_shapes))
    row_count = min(max(_MAX_GENERATED_ELEMENTS // row_elements, 2), _MAX_GENERATED_ROWS)
    if task.vectors:
        levels, scale = np.array(task.observation_levels), normalizer.observation_scale[0]
        noise = rng.normal(size=(row_count, len(levels))) / np.where(scale > 0, scale, np.inf)
        numbers = np.clip(
            normalizer.observation_mean[0] + noise, normalizer.lowest, normalizer.highest
        )
        labels = rng.integers(np.maximum(levels, 1), size=numbers.shape)
        fields.append(np.where(levels > 0, labels, numbers).astype(np.float32))
        fields[0][-1, 0] = np.nan
    for i, part in enumerate(task.images, len(fields)):
        peak = {"uint8": 255, "bool": 1}.get(part.dtype, 1 / normalizer.observation_scale[i])
        pixels = peak * rng.random((row_count, *part.frame_shape))
        fields.append((pixels if part.dtype == "float32" else pixels.round()).astype(part.dtype))
    return parts.pack_fields(task, fields)


def _flatten_observations(task: specs.Task, observations: np.ndarray) -> np.ndarray:
    """Converts stored observations to rows of all parts, flattened, with labels as indices."""
    unlabelled = tuple(part._replace(labels=()) for part in task.observations)
    arrays = parts.unpack_observations(
        dataclasses.replace(task, observations=unlabelled), observations
    )
    return np.hstack([parts.flatten_rows(arrays[part.name]) for part in task.observations])
