"""Subsets of a dataset, as the REM and TSRL papers take them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.dataset import Dataset, Shard
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions


def select_subset(dataset: Dataset, options: DataOptions) -> Dataset:
    """Returns the subset that `data_checkpoints`, `data_fraction` and `data_transitions` select.

    Args:
        dataset: The whole dataset.
        options: Those options, which apply in that order, and `data_seed`.
    """

    def select_episodes(subset: Dataset) -> Dataset:
        if options.data_checkpoints:
            subset = _take_checkpoints(subset, options.data_checkpoints)
        if options.data_fraction < 1:
            subset = _sample_fraction(subset, options.data_fraction, options.data_seed)
        if options.data_transitions:
            subset = _sample_transitions(subset, options.data_transitions, options.data_seed)
        return subset

    return dataset.apply_transform(select_episodes)


def _take_checkpoints(dataset: Dataset, count: int) -> Dataset:
    if not dataset.checkpoints:
        raise errors.InputError(f"{dataset.name} is not stored in checkpoints.")
    if count > len(dataset.shards):
        names = ", ".join(shard.name.rpartition("/")[2] for shard in dataset.shards)
        raise errors.InputError(
            f"{dataset.name} has {len(dataset.shards)} checkpoints, not {count}: {names}."
        )
    return dataclasses.replace(dataset, shards=dataset.shards[:count])


def _sample_fraction(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Samples an exact fraction if episode counts are known, or else each episode independently."""
    counts = [shard.episodes for shard in dataset.shards if shard.episodes is not None]
    if len(counts) == len(dataset.shards):
        ranks = np.random.RandomState(seed).permutation(sum(counts))
        return _filter_episodes(dataset, ranks < max(1, round(fraction * sum(counts))), counts)

    def sample_shard(index: int, shard: Shard) -> Shard:
        def read_episodes() -> Iterator[Episode]:
            rng = np.random.RandomState([seed, index])
            return (episode for episode in shard.read() if rng.random_sample() < fraction)

        return Shard(
            shard.name, read_episodes, shard.size, None, shard.steps and shard.steps * fraction
        )

    shards = list(itertools.starmap(sample_shard, enumerate(dataset.shards)))
    return dataclasses.replace(dataset, shards=shards, locations=None)


def _sample_transitions(dataset: Dataset, count: int, seed: int) -> Dataset:
    """Samples whole episodes whose total is nearest to `count` transitions. Reads every episode."""
    sizes_by_shard = [[episode.usable.sum() for episode in shard()] for shard in dataset.shards]
    sizes = np.array(list(itertools.chain.from_iterable(sizes_by_shard)), int)
    if not sizes.size:
        return dataset
    order = np.random.RandomState(seed).permutation(len(sizes))
    last_rank = np.argmin(np.abs(np.cumsum(sizes[order]) - count))
    return _filter_episodes(dataset, np.argsort(order) <= last_rank, list(map(len, sizes_by_shard)))


def _filter_episodes(dataset: Dataset, selected: np.ndarray, counts: list[int]) -> Dataset:
    def read_episodes(shard: Shard, mask: np.ndarray) -> Iterable[Episode]:
        return itertools.compress(shard.read(), mask)

    shards = [
        shard._replace(read=functools.partial(read_episodes, shard, mask), episodes=int(mask.sum()))
        for shard, mask in zip(
            dataset.shards, np.split(selected, np.cumsum(counts)[:-1]), strict=True
        )
        if mask.any()
    ]
    return dataclasses.replace(dataset, shards=shards, locations=None)
