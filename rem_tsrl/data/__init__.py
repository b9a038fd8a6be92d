"""Datasets, episodes, their statistics, and the replay buffer that batches are sampled from.

Importing this package loads neither JAX nor TensorFlow. `batches`, `columns`, `features`,
`normalizer` and `replay_buffer` need JAX.
"""

from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.sources import load_dataset

__all__ = ["Dataset", "Episode", "load_dataset"]
