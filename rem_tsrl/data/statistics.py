"""A dataset's statistics: its complete task, its size and ranges, and whether it fits in memory.

Images that are a whole observation are not decoded. A large dataset with only images and discrete
actions is summarized from its leading episodes, and any other from all. The memory limit affects
only `fits_in_memory`, `rows` and `fingerprint`, never what is learned.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from rem_tsrl import errors, specs
from rem_tsrl.data import outliers, parts
from rem_tsrl.data.dataset import Dataset, TableReport, wrap_read_errors
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.images import EncodedImages
from rem_tsrl.data.moments import Moments

_ROW_OVERHEAD_BYTES = 24  # A row's reward, flags, episode statistics and index in the buffer.
_MAX_CACHED_BYTES = 1e9
_MAX_SUMMARIZED_IMAGE_BYTES = 1e9
_LEADING_ROWS = 50_000
_MAX_SAMPLED_REWARDS = 1_000_000
_LOW_REWARD_QUANTILE = 0.01


@dataclasses.dataclass(frozen=True)
class DatasetStatistics:
    """The result of one pass over a dataset. E is the number of episodes summarized.

    Attributes:
        task: The task, with all labels counted and `never_taken` set.
        transitions: The number of transitions, estimated for a large image dataset. None if its
            format allows no estimate.
        ordered: As in `Dataset`.
        has_rewards: As in `Dataset`. Without rewards, their statistics are those of zeros.
        period: As in `Dataset`.
        table_report: As in `Dataset`.
        notes: Warnings about outliers that may be valid values.
        observations: One entry for each of `task.field_shapes`. It is empty for integer images.
        actions: The moments of the stored actions.
        action_changes: The moments of the absolute change in action between consecutive steps.
        rewards: The moments of the rewards.
        reward_size: The mean magnitude of the nonzero rewards.
        low_reward: The 1% quantile of the rewards.
        returns: (E,) undiscounted returns.
        lengths: (E,) episode lengths.
        terminated: (E,) whether each episode ends in a terminal step.
        all_returns: The return of every episode. Empty unless the whole dataset was read.
        leading_episodes: The episodes of the first 50,000 rows.
        fits_in_memory: Whether the dataset fits within the memory limit.
        row_bytes: The size of one row in the replay buffer.
        rows: The number of rows that fit. An episode of T steps takes T + 1.
        fingerprint: The count and checksum of those rows.
        episodes: All episodes of a small dataset, so that it is read only once. Otherwise empty.
    """

    task: specs.Task
    transitions: int | None
    ordered: bool
    has_rewards: bool
    period: tuple[float, float] | None
    table_report: TableReport
    notes: list[str]
    observations: list[Moments]
    actions: Moments
    action_changes: Moments
    rewards: Moments
    reward_size: float
    low_reward: float
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    all_returns: list[float]
    leading_episodes: list[Episode]
    fits_in_memory: bool
    row_bytes: int
    rows: int
    fingerprint: str
    episodes: list[Episode]

    @property
    def size(self) -> int:
        """The number of transitions or, if that is unknown, the number that were summarized."""
        return self.transitions or self.rewards.count

    @property
    def signature(self) -> list[float]:
        """An identifier that, unlike `fingerprint`, is independent of the observed columns."""
        return [self.rewards.count, float(self.rewards.mean), float(np.sum(self.actions.mean))]

    def describe_rows(self) -> dict[str, Any]:
        """Returns the entries of evidence.json that say which of the source's rows were used."""
        report = self.table_report
        rows = {"count": report.row_count, "missing": report.missing_rows}
        rows |= {"violations": report.violation_count, "checked": report.checked_row_count}
        entries = {"transitions": self.size, "period": self.period, "rows": rows}
        return entries | {"units": dict(report.units), "time_zones": report.time_zones}


class _Accumulator:
    """The running totals behind `DatasetStatistics`."""

    def __init__(self, task: specs.Task) -> None:
        self.observations = [Moments() for _ in task.field_shapes]
        self.actions, self.action_changes = Moments(), Moments()
        self.rewards, self.reward_magnitudes = Moments(), Moments()
        self.outcomes: list[tuple[float, int, bool]] = []
        self.sampled_rewards: list[np.ndarray] = []
        self.leading_episodes: list[Episode] = []
        self._has_continuous_actions = bool(task.continuous_size)
        self._discrete_columns = _find_discrete_columns(task)
        self.label_mask = np.zeros((len(self._discrete_columns), specs.MAX_LABELS), bool)

    def add(self, episode: Episode, rows_before: int) -> None:
        usable = slice(None) if episode.usable.all() else episode.usable
        fields = parts.split_fields(episode.observations)
        for moments, field in zip(self.observations, fields, strict=True):
            if field.dtype.kind == "f" or len(field.shape) < 3:
                moments.add(field[:-1][usable])
        rewards = episode.rewards[usable]
        if self.rewards.count < _MAX_SAMPLED_REWARDS:
            self.sampled_rewards.append(rewards)
        if rows_before < _LEADING_ROWS:
            self.leading_episodes.append(episode)
        self.actions.add(episode.actions[usable])
        if self._has_continuous_actions:
            is_consecutive = episode.has_successor[:-1] & episode.usable[1:]
            self.action_changes.add(np.abs(np.diff(episode.actions, axis=0)[is_consecutive]))
        self.rewards.add(rewards)
        self.reward_magnitudes.add(np.abs(rewards[rewards != 0]))
        self.outcomes.append((episode.total_reward, len(episode), episode.terminated))

    def mark_labels(self, episode: Episode) -> None:
        if self._discrete_columns:
            labels = _select_labels(episode, self._discrete_columns)
            self.label_mask[np.arange(len(self.label_mask)), labels] = True


def compute_statistics(dataset: Dataset, memory_bytes: float) -> DatasetStatistics:
    """Returns the statistics of a dataset, or raises `InputError` if it cannot be trained on.

    Args:
        dataset: The dataset, which is read once.
        memory_bytes: The size limit of the replay buffer.
    """
    cached_episodes, all_returns, totals = [], list[float](), None
    row_count = buffered_row_count = row_bytes = 0
    checksum = zlib_ng.crc32(repr([shard.size for shard in dataset.shards]).encode())
    for episode in validate_episodes(dataset, dataset.interleave_episodes()):
        if totals is None:
            task = dataset.infer_task(episode)
            check_size_limits(task, dataset.name)
            totals, detector = _Accumulator(task), outliers.OutlierDetector(dataset, task)
            is_sampled = task.discrete and not task.vectors
            max_bytes = _MAX_SUMMARIZED_IMAGE_BYTES if is_sampled else np.inf
            row_bytes = episode.observations[0].nbytes + episode.actions[0].nbytes
            row_bytes += _ROW_OVERHEAD_BYTES + task.has_action_masks * task.action_size
        is_summarized = row_count * row_bytes <= max_bytes or not totals.rewards.count
        is_buffered = row_count * row_bytes <= memory_bytes or not totals.rewards.count
        if not (is_summarized or is_buffered):
            all_returns.clear()
            break
        all_returns.append(episode.total_reward)
        if is_summarized:
            totals.add(episode, row_count)
            detector.add(episode)
        totals.mark_labels(episode)
        row_count += len(episode) + 1
        if is_buffered:
            checksum, buffered_row_count = _update_checksum(episode, checksum), row_count
        cached_episodes.append(episode)
        if row_count * row_bytes > min(memory_bytes, _MAX_CACHED_BYTES):
            cached_episodes.clear()
    if totals is None or not totals.rewards.count:
        raise errors.InputError(f"{dataset.name}: there is no transition to learn from")

    with wrap_read_errors(dataset.name):
        if task.vectors:
            bounds = np.reshape([totals.observations[0].low, totals.observations[0].high], (2, -1))
            outliers.check_float32_precision(bounds, specs.get_column_names(task.vectors))
        notes = detector.list_warnings(strict=True)
    fits, count = row_count * row_bytes <= memory_bytes, totals.rewards.count
    returns, lengths, terminated = np.array(totals.outcomes).T
    return DatasetStatistics(
        task=_complete_labels(task, totals.label_mask, is_summarized),
        transitions=count if is_summarized else _estimate_size(dataset, count, len(returns)),
        ordered=dataset.ordered,
        has_rewards=dataset.has_rewards,
        period=dataset.period,
        table_report=dataset.table_report,
        notes=notes,
        observations=totals.observations,
        actions=totals.actions,
        action_changes=totals.action_changes,
        rewards=totals.rewards,
        reward_size=float(totals.reward_magnitudes.mean) if totals.reward_magnitudes.count else 1.0,
        low_reward=float(np.quantile(np.concatenate(totals.sampled_rewards), _LOW_REWARD_QUANTILE)),
        returns=returns,
        lengths=lengths,
        terminated=terminated.astype(bool),
        all_returns=all_returns,
        leading_episodes=totals.leading_episodes,
        fits_in_memory=fits,
        row_bytes=row_bytes,
        rows=buffered_row_count,
        fingerprint=f"{buffered_row_count} rows{'' if fits else ' and more'}, CRC {checksum:08x}",
        episodes=cached_episodes,
    )


def check_size_limits(task: specs.Task, name: str) -> None:
    """Raises `InputError` if a task has too many inputs, action columns or pixels.

    Args:
        task: The task, with its history.
        name: The dataset's name in the message.
    """
    pixel_count = task.history * sum(part.size for part in task.images)
    for unit, size, limit in [
        ("observed numbers, with any history and categories", task.input_size, specs.MAX_INPUTS),
        ("action columns", len(task.action_levels), specs.MAX_ACTION_COLUMNS),
        ("pixels, with any history (--image_size reduces them)", pixel_count, specs.MAX_PIXELS),
    ]:
        if size > limit:
            raise errors.InputError(f"{name}: it has {size:,} {unit}, and the limit is {limit:,}.")


def _find_discrete_columns(task: specs.Task) -> list[int]:
    column_parts = specs.list_column_parts(task.actions)
    return [index for index, part in enumerate(column_parts) if part.kind != "continuous"]


def _select_labels(episode: Episode, columns: list[int]) -> np.ndarray:
    """Returns the (usable steps, columns) label indices of some action columns."""
    return episode.actions.reshape(len(episode), -1)[episode.usable][:, columns].astype(int)


def _complete_labels(task: specs.Task, label_mask: np.ndarray, is_complete: bool) -> specs.Task:
    """Infers labels that the reader did not state, and sets `never_taken` if `is_complete`."""
    masks, actions = iter(label_mask), []
    for part in task.actions:
        if part.kind != "continuous":
            max_index = max(np.flatnonzero(next(masks))[-1] for _ in range(part.size))
            part = part._replace(labels=part.labels or tuple(range(max_index + 1)))
        actions.append(part)
    task = dataclasses.replace(task, actions=tuple(actions))
    never_taken = tuple(
        start + index
        for (start, stop), mask in zip(task.one_hot_ranges, label_mask, strict=True)
        for index in np.flatnonzero(~mask[: stop - start]).tolist()
    )
    return dataclasses.replace(task, never_taken=never_taken if is_complete else ())


def _estimate_size(dataset: Dataset, transition_count: int, episode_count: int) -> int | None:
    """Extrapolates the number of transitions from the counts in the leading episodes."""
    sizes = [
        shard.steps if shard.episodes is None else shard.episodes * transition_count / episode_count
        for shard in dataset.shards
    ]
    return None if None in sizes else max(round(sum(filter(None, sizes))), transition_count)


def iterate_episodes(dataset: Dataset, statistics: DatasetStatistics) -> Iterable[Episode]:
    """Returns one epoch of validated episodes, from the cache in `statistics` if it has them.

    Args:
        dataset: The dataset.
        statistics: Its statistics.
    """
    return statistics.episodes or validate_episodes(dataset, dataset.interleave_episodes())


def compute_mean_return(dataset: Dataset, statistics: DatasetStatistics) -> float:
    """Returns the mean over all episodes, since a learning agent's leading episodes are weaker.

    It excludes any reward offset, so that it is comparable with an environment's returns.

    Args:
        dataset: The dataset, which is read again if `statistics` covers only a part.
        statistics: Its statistics.
    """
    returns = statistics.all_returns or [
        e.total_reward for e in iterate_episodes(dataset, statistics)
    ]
    mean_return = float(np.mean(returns))
    if dataset.reward_offset:
        lengths = [len(episode) for episode in iterate_episodes(dataset, statistics)]
        mean_return -= dataset.reward_offset * float(np.mean(lengths))
    return mean_return


def validate_episodes(dataset: Dataset, episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Yields the non-empty episodes. Raises on a changed shape, a non-finite value or a bad label.

    Args:
        dataset: The dataset, for its name and task.
        episodes: Its episodes, in any order.
    """
    name, first_shapes = dataset.name, None
    for episode in filter(len, episodes):
        shapes = episode.observations.shape[1:], episode.actions.shape[1:]
        if first_shapes is None:
            task, first_shapes = dataset.infer_task(episode), shapes
            discrete_columns = _find_discrete_columns(task)
        if shapes != first_shapes:
            raise errors.InputError(
                f"{name}: observations and actions change shape from {first_shapes} to {shapes}"
            )
        for field, step in find_non_finite(episode).items():
            raise errors.InputError(
                f"{name}: {field} are not finite at step {step} of an episode of {len(episode)} "
                "steps. `rem-tsrl inspect` lists every such location."
            )
        for column in discrete_columns:
            labels = episode.actions.reshape(len(episode), -1)[episode.usable, column]
            _check_labels(name, labels, task.action_levels[column])
        _check_mask_shape(name, task, episode)
        yield episode


def _check_mask_shape(name: str, task: specs.Task, episode: Episode) -> None:
    expected = (len(episode) + 1, task.action_size) if task.has_action_masks else None
    if (shape := None if episode.action_masks is None else episode.action_masks.shape) != expected:
        raise errors.InputError(
            f"{name}: an episode of {len(episode)} steps with {task.action_size} actions has "
            f"action masks of shape {shape}, where {expected} is expected"
        )


def _check_labels(name: str, labels: np.ndarray, label_count: int) -> None:
    low, high = int(labels.min(initial=0)), int(labels.max(initial=0))
    if low < 0 or high >= max(specs.MAX_LABELS, label_count):
        raise errors.InputError(
            f"{name}: discrete actions count from 0 to at most {specs.MAX_LABELS - 1}, but one is "
            f"{low or high}. Store continuous actions as floats."
        )
    if 0 < label_count <= high:
        raise errors.InputError(
            f"{name}: action {high} occurs, but the task has {label_count} discrete actions. "
            "--env or --num_actions states their number."
        )


def find_non_finite(episode: Episode) -> dict[str, int]:
    """Returns the first step with a non-finite value in each field that has one.

    Args:
        episode: The episode. Values that training does not use are not checked.
    """
    fields = [("observations", values) for values in parts.split_fields(episode.observations)]
    first_steps = {}
    for field, values in [*fields, ("actions", episode.actions), ("rewards", episode.rewards)]:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            is_used = episode.used_observations if field == "observations" else episode.usable
            is_invalid = is_used & ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
            if is_invalid.any():
                first_steps[field] = int(is_invalid.argmax())
    return first_steps


def _update_checksum(episode: Episode, checksum: int) -> int:
    """Adds the fields that agents train on, which exclude `times` and `propensities`."""
    fields = [episode.observations, episode.actions, episode.rewards]
    fields += [episode.terminal, episode.has_successor]
    for values in fields if episode.action_masks is None else [*fields, episode.action_masks]:
        if isinstance(values, EncodedImages):
            values = np.frombuffer(b"".join(values.files), np.uint8)
        checksum = zlib_ng.crc32(np.ascontiguousarray(values).view(np.uint8), checksum)
    return checksum
