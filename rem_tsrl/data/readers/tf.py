"""Lazy imports of TensorFlow and TFDS, which only `tfds:` names and tf.data pipelines need."""

import contextlib
import functools
import os
from typing import Any

from rem_tsrl import errors


@functools.cache
def import_tensorflow() -> Any:
    """Returns TensorFlow, with its logging silenced and the GPUs left to JAX."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # Unset, or set by importing JAX.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    tf = errors.import_optional("tensorflow", extra="rlds")
    with contextlib.suppress(RuntimeError):  # The caller has already initialized the devices.
        tf.config.set_visible_devices([], "GPU")
    return tf


@functools.cache
def import_tfds() -> Any:
    """Returns TensorFlow Datasets, after configuring TensorFlow."""
    import_tensorflow()
    return errors.import_optional("tensorflow_datasets", extra="rlds")
