"""`export`: one ONNX file that computes what `policy.step` computes."""

import dataclasses
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rem_tsrl
from rem_tsrl import errors, files, specs
from rem_tsrl.deployment import loading, verification
from rem_tsrl.deployment.monitor import TESTS
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.deployment.step import compute_step
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir

_NOT_EVALUATED = "not_evaluated"
_MODEL_DESCRIPTION = (
    "Each row of `observations` holds the parts in the order of `observation_names`, in the "
    "dataset's units, and each row of `actions` those of `action_names`. A part with labels is the "
    "index of its label, from 0, in `observation_parts`, `action_parts` or `action_labels`. Give "
    "NaN for a missing reading or an unknown label. Any `memory` is zeros at first, and then the "
    "last `next_memory`, whose last numbers must be the commands that were applied. Where "
    "`in_data` is false, fall back to another controller. An alarm of a `monitor` holds until you "
    "zero the first `size` numbers of the memory. Commands always lie within `action_low` and "
    "`action_high`, which have priority over `action_rate`."
)


def export(
    workdir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    seed: int | None = None,
    algo: Any = None,
    *,
    allow_unverified: bool = False,
    monitor: bool = True,
    action_mask: bool = False,
) -> str:
    """Writes a run's policy, with its normalization, guards and monitor, as an ONNX file.

    The model first runs in onnxruntime, and nothing is written unless it matches the policy.

    Args:
        workdir: The run's work directory.
        out: The .onnx file to write.
        seed: The seed whose policy is written. The default is the run's first.
        algo: The agent class, which only a run of a custom algorithm needs.
        allow_unverified: Whether to export a policy whose evaluation's outcome is not `better`.
            Otherwise that raises `UnverifiedPolicyError`. A policy without any evaluation is
            exported, with the outcome `not_evaluated`.
        monitor: Whether to include the policy's monitor, if it has one. A monitor needs a memory.
        action_mask: Whether the file takes an `action_mask` even if the dataset had no masks.

    Returns:
        The path of the file. Its `observations` and `actions` are batches in the dataset's units.
    """
    onnx = errors.import_optional("onnx", extra="onnx")
    path = files.validate_output_path(out, (".onnx",))
    directory = Workdir(workdir)
    config = directory.read_run_config()
    seed = config.run.seeds[0] if seed is None else seed
    policy = loading.load_policy(workdir, seed, algo)
    policy = policy if monitor else dataclasses.replace(policy, monitor=None)
    checksum = checkpoints.compute_checksum(policy.state)
    outcome = directory.read_outcome(seed, checksum) or _NOT_EVALUATED
    if outcome not in ("better", _NOT_EVALUATED) and not allow_unverified:
        stale = " The existing file is from an earlier export." if path.exists() else ""
        remedy = "--allow_unverified to write it anyway"
        if outcome == "better_if_randomized":
            remedy = f"--randomized to `train` if the actions' variation was random, or {remedy}"
        raise errors.UnverifiedPolicyError(
            f"{directory} has nothing fit to deploy: the outcome of seed {seed} is `{outcome}`. "
            f"{path} was not written.{stale} Give {remedy}."
        )
    if action_mask and not any(policy.task.action_levels):
        raise errors.InputError(f"action_mask needs discrete actions, and {directory} has none.")
    model = _translate_policy(policy, action_mask or policy.task.has_action_masks)
    model.producer_name, model.producer_version = files.SIGNATURE, rem_tsrl.__version__
    model.doc_string = _MODEL_DESCRIPTION
    entries = _describe_policy(policy) | {"outcome": outcome, "policy_checksum": checksum}
    entries["sample_period"] = config.data.sample_period
    metadata = {key: json.dumps(value) for key, value in entries.items() if value}
    metadata["seed"] = str(seed)
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    content = model.SerializeToString()
    verification.verify_model(content, policy, directory.read_sample())
    files.write_atomically(path, content)
    return str(path)


def _translate_policy(policy: Policy, has_mask: bool) -> Any:
    from rem_tsrl.deployment import onnx_graph

    task, memory_size = policy.task, policy.start(0).shape[1]
    first, *others = task.observations
    shape = first.shape if first.shape and not others else (sum(p.size for p in task.observations),)
    dtype = np.uint8 if first.dtype == "uint8" and not others else np.float32
    inputs = {"observations": jax.ShapeDtypeStruct(shape, dtype)}
    output_names = ["actions", "in_data"]
    if memory_size:
        inputs["memory"] = jax.ShapeDtypeStruct((memory_size,), np.float32)
        output_names.insert(1, "next_memory")
    if has_mask:
        inputs["action_mask"] = jax.ShapeDtypeStruct((sum(task.action_levels),), bool)

    def step_policy(observations: jax.Array, *arrays: jax.Array) -> Any:
        rows = observations.reshape(observations.shape[0], -1)
        memory = arrays[0] if memory_size else rows[:, :0].astype(np.float32)
        mask = arrays[-1] if has_mask else None
        arguments = policy.state, policy.normalizer, _split_rows(task, rows), memory
        actions, memory, in_data = compute_step(
            policy.agent, *arguments, action_mask=mask, monitor=policy.monitor
        )
        return (actions, memory, in_data) if memory_size else (actions, in_data)

    return onnx_graph.translate_function(step_policy, inputs, output_names)


def _describe_policy(policy: Policy) -> dict[str, Any]:
    """Returns the metadata entries. One that does not apply to this policy is falsy."""
    task, normalizer, action = policy.task, policy.normalizer, policy.task.actions[0]
    observations = task.observations
    needs_parts = any(part.labels or (part.shape and observations[1:]) for part in observations)
    names = specs.get_column_names(task.vectors)
    return {
        "observation_names": observations[0].name and [part.name for part in observations],
        "action_names": action.name and [part.name for part in task.actions],
        "action_labels": task.discrete and not action.has_index_labels and action.labels,
        "action_low": normalizer.action_low.tolist(),
        "action_high": normalizer.action_high.tolist(),
        "action_rate": task.memory_length and normalizer.action_rate.tolist(),
        "min_on_steps": any(task.min_on_steps) and task.min_on_steps,
        "min_off_steps": any(task.min_off_steps) and task.min_off_steps,
        "action_limit_priority": task.memory_length and task.continuous_size and "range",
        "resized_images": task.resized
        and {part.name: part.frame_shape[:2] for part in task.images},
        "monitor": policy.monitor
        and {
            "size": policy.monitor.state_size,
            "tests": TESTS,
            "columns": [names[index] for index in task.state_columns],
        },
        "unused_observations": policy.unused,
        "observation_parts": needs_parts and [part._asdict() for part in observations],
        "action_parts": task.mixed and [part._asdict() for part in task.actions],
    }


def _split_rows(task: specs.Task, rows: jax.Array) -> list[jax.Array]:
    """Converts rows of all parts, flattened and concatenated, to the stored fields."""
    if not task.images:
        return [rows]
    offsets = np.cumsum([part.size for part in task.observations[:-1]], dtype=int)
    values = dict(zip(task.observations, jnp.split(rows, offsets, axis=1), strict=True))
    fields = [jnp.hstack([values[part] for part in task.vectors])] if task.vectors else []
    for part in task.images:
        image = values[part].reshape(-1, *part.shape)
        fields.append(image.transpose(0, 2, 3, 1) if part.channels_first else image)
    return fields
