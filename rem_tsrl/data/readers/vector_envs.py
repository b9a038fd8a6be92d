"""Separates the rows of vector environments, and removes the rows that autoreset inserts.

With Gymnasium's next-step autoreset, the row after an episode's end holds the final observation,
an ignored action and a reward of 0. With same-step autoreset, the observation that the last step
returns is already the next episode's first.
"""

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data import parts
from rem_tsrl.data.dataset import Locations
from rem_tsrl.data.readers.options import ReaderOptions
from rem_tsrl.data.readers.successors import Rows, find_breaks

_MAX_ENV_COUNT = 4096
_MAX_SAMPLE_ROWS = 40_000
_MAX_SAMPLE_COLUMNS = 64
_JUMP_RATIO = 5  # A reset's mean squared distance exceeds a step's by at least this factor.


def normalize_rows(
    rows: Rows,
    options: ReaderOptions,
    locations: Locations,
    env_ids: np.ndarray | None = None,
    final_observations: np.ndarray | None = None,
) -> tuple[Rows, list[str]]:
    """Groups rows by environment, and undoes the effects of autoreset.

    Args:
        rows: N steps, in the order of recording.
        options: Supplies `num_envs` and `autoreset_mode`, which are otherwise detected.
        locations: Supplies the unit and file names for messages.
        env_ids: Each row's environment, shape (N,), if the source states it.
        final_observations: The next observation of each row that ends an episode, shape (N, ...).

    Returns:
        The rows, in which each environment's last row is truncated, and notes on what changed.

    Raises:
        InputError: If the number of environments or the autoreset mode is ambiguous.
    """
    notes = []
    row_count = len(rows.rewards)
    if env_ids is None and (env_count := options.num_envs or _infer_env_count(rows, locations)) > 1:
        env_ids = np.arange(row_count) % env_count
        notes.append(f"its rows interleave {env_count} environments, which are separated")
    is_env_end = np.arange(row_count) == row_count - 1
    if env_ids is not None:
        order = np.argsort(env_ids, kind="stable")
        rows = rows.select(order)
        final_observations = None if final_observations is None else final_observations[order]
        is_env_end[:-1] = env_ids[order[:-1]] != env_ids[order[1:]]
    locations = locations._replace(numbers=rows.row_numbers)
    ends = np.flatnonzero(rows.done & ~is_env_end)

    mode = options.autoreset_mode or _infer_autoreset_mode(rows, ends, is_env_end)
    if not mode and final_observations is None:
        problem = (
            f"every row after an episode's end, such as {locations.format_row(int(ends[0]) + 1)}, "
            "has a reward of 0 and may be a reset. Give --autoreset_mode next_step if the "
            "environment ignored its action, and otherwise same_step"
        )
        if env_ids is not None:
            raise errors.InputError(problem)
        if len(ends) > 2:
            notes.append(problem)

    has_successor = np.ones(row_count, bool)
    successors = rows.successors
    if successors is None and (mode == "next_step" or final_observations is not None):
        successors = np.roll(rows.observations, -1, axis=0)
        has_successor = ~is_env_end
    elif successors is not None and mode != "next_step" and len(ends):
        is_linked = ~find_breaks(rows)
        if is_linked[ends].mean() > 0.5:  # These successors are the next episodes' starts.
            has_successor = ~(rows.done & (is_linked | is_env_end))
    if final_observations is not None and successors is not None:
        successors = successors.copy()
        successors[rows.done] = final_observations[rows.done]
        has_successor |= rows.done
    resets = ends + 1 if mode == "next_step" else ends[:0]
    if (flagged := resets[rows.done[resets]]).size:
        raise errors.InputError(
            f"--autoreset_mode is next_step, but {locations.format_row(flagged[0])} follows an "
            "episode's end and ends an episode itself"
        )
    truncated = rows.truncated | is_env_end if env_ids is not None else rows.truncated
    rows = rows._replace(successors=successors, truncated=truncated, has_successor=has_successor)
    if resets.size:
        description = "rows that are dropped as resets of --autoreset_mode next_step"
        notes += locations.format_count_note(description, resets)
        rows = rows.select(np.delete(np.arange(row_count), resets))
    return rows, notes


def infer_time_axis(rows: Rows, shape: tuple[int, ...]) -> int:
    """Returns which of two leading array axes is time, or raises `InputError` if it is ambiguous.

    Args:
        rows: The arrays with both axes flattened in C order.
        shape: The lengths of the two axes.
    """
    done = rows.done.reshape(shape)
    if 1 in shape or done.all():
        return int(shape[0] == 1)
    # Episodes that all end at once fill one slice across the time axis.
    synchronized = [done.all(axis=1 - axis).any() for axis in (0, 1)]
    indices = np.arange(done.size).reshape(shape)
    distances = []
    for starts, stride in [(indices[:-1], shape[1]), (indices[:, :-1], 1)]:
        starts = starts[~rows.done[starts]][:_MAX_SAMPLE_ROWS]
        expected = rows.observations if rows.successors is None else rows.successors
        distances.append(_compute_distance(expected, starts, rows.observations, starts + stride))
    if synchronized[0] != synchronized[1] and min(shape) > 2:
        return int(synchronized[1])
    if min(distances) < 0.7 * max(distances):
        return int(distances[1] < distances[0])
    if shape[0] >= 4 * shape[1]:
        return 0
    raise errors.InputError(
        f"the arrays have leading axes {shape}, and their values do not show which is time. Give "
        "--time_axis 0 for (time, environment, ...) or 1 for (environment, time, ...)"
    )


def _infer_env_count(rows: Rows, locations: Locations) -> int:
    """Returns the stride at which successors match rows. Without successors, it only checks."""
    if rows.successors is not None:
        return _find_successor_stride(rows)
    stride = _find_timeout_stride(rows.truncated) or _find_smoothest_stride(rows)
    if stride:
        raise errors.InputError(
            f"{locations.format_row(0)} seems to continue in {locations.format_row(stride)}, and "
            f"so on, as if {stride} environments' rows were interleaved. Give --num_envs {stride} "
            "to separate them, or --num_envs 1 if each row leads to the next"
        )
    return 1


def _find_successor_stride(rows: Rows) -> int:
    """Returns the least k for which each continuing row's successor is k rows later, or else 1."""
    assert rows.successors is not None
    if not (find_breaks(rows) & ~rows.done)[:-1].any():
        return 1
    state_hashes, successor_hashes = (
        np.array([hash(values[i].tobytes()) for i in range(min(len(values), 2 * _MAX_ENV_COUNT))])
        for values in (rows.observations, rows.successors)
    )
    continuing = np.flatnonzero(~rows.done[: len(state_hashes)])
    for stride in range(2, len(state_hashes) // 2 + 1):
        starts = continuing[: np.searchsorted(continuing, len(state_hashes) - stride)]
        if len(starts) > 3 and (successor_hashes[starts] == state_hashes[starts + stride]).all():
            return stride
    return 1


def _find_timeout_stride(truncated: np.ndarray) -> int:
    """Returns k if timeouts come only in aligned runs of k > 1 rows, and otherwise 0."""
    starts, stops = np.flatnonzero(np.diff(truncated, prepend=False, append=False)).reshape(-1, 2).T
    lengths = np.unique(stops - starts)
    if len(starts) < 2 or len(lengths) > 1 or lengths[0] == 1 or (stops % lengths[0]).any():
        return 0
    return int(lengths[0])


def _find_smoothest_stride(rows: Rows) -> int:
    """Returns the least k > 1 for which rows k apart are closer than nearer rows, or else 0."""
    row_count = min(len(rows.observations), _MAX_SAMPLE_ROWS)
    if row_count < 16 or rows.done.mean() > 0.5:
        return 0
    values = _standardize_columns(rows.observations, rows.observations, slice(row_count))
    # The variogram: the mean squared distance between rows at every lag, through the FFT.
    power = (np.abs(np.fft.rfft(values, 2 ** (2 * row_count).bit_length(), axis=0)) ** 2).sum(1)
    energy = np.cumsum(np.square(values, dtype=float).sum(axis=1))
    lagged_energy = energy[::-1] + energy[-1] - np.append(0, energy[:-1])
    distance = (lagged_energy - 2 * np.fft.irfft(power)[:row_count]) / np.arange(row_count, 0, -1)
    strides = np.arange(2, min(row_count // 5, _MAX_ENV_COUNT) + 1)
    nearest = np.minimum.accumulate(distance[1:])[strides - 2]
    cumulative = np.cumsum(distance)
    average = cumulative[strides - 1] / (strides - 1)
    later_average = (cumulative[5 * strides - 1] - cumulative[4 * strides]) / (strides - 1)
    # Between environments the distance barely depends on the lag, unlike within an oscillation.
    threshold = np.where(distance[1] > 0.7 * average, 0.7, 0.1)
    threshold = np.minimum(threshold, max(1 - 5 / np.sqrt(row_count), 0.05))  # Sampling noise.
    matches = strides[
        (distance[strides] < threshold * nearest)
        & (distance[2 * strides] > 1.2 * distance[strides] + 1e-9)  # A cycle would not drift.
        & (later_average > 0.8 * average)  # A damped alternation would decay.
    ]
    return int(matches[0]) if matches.size else 0


def _infer_autoreset_mode(rows: Rows, ends: np.ndarray, is_env_end: np.ndarray) -> str:
    """Returns "next_step" if the rows after `ends` are resets, "same_step" if not, or else ""."""
    resets = ends + 1
    if not len(ends) or rows.rewards[resets].any() or rows.done[resets].any():
        return "same_step"
    if rows.successors is not None and find_breaks(rows)[ends].any():
        return "same_step"
    observations = rows.observations
    if len(ends := ends[~is_env_end[resets]][:_MAX_SAMPLE_ROWS]):
        first_distance, second_distance, start_distance, next_start_distance = (
            _compute_distance(observations, left, observations, right)
            for left, right in [
                (ends, ends + 1),
                (ends + 1, ends + 2),
                (ends + 1, np.zeros_like(ends)),
                (ends + 2, np.zeros_like(ends)),
            ]
        )
        if start_distance == 0:  # Every episode starts in one state.
            return "same_step"
        if len(ends) > 2 and next_start_distance == 0:
            return "next_step"
        if first_distance > _JUMP_RATIO * second_distance:
            return "same_step"
        steps = np.flatnonzero(~rows.done & ~is_env_end)
        steps = np.setdiff1d(steps[:_MAX_SAMPLE_ROWS], resets)
        step_distance = _compute_distance(observations, steps, observations, steps + 1)
        if len(ends) > 2 and second_distance > _JUMP_RATIO * max(first_distance, step_distance):
            return "next_step"
    # Otherwise only rewards can tell: if they are rarely 0, even in an environment's first row.
    zero_rate = (np.sum(rows.rewards == 0) - len(resets) + 1) / (len(rows.rewards) + 2)
    has_first_reward = rows.rewards[np.roll(is_env_end, 1)].any()
    is_significant = zero_rate < 0.1 and zero_rate ** len(resets) < 0.02
    return "next_step" if has_first_reward and is_significant else ""


def _compute_distance(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> float:
    """Returns the mean squared distance between pairs of standardized observations."""
    difference = _standardize_columns(left, right, left_rows) - _standardize_columns(
        right, right, right_rows
    )
    return float(np.square(difference).sum() / max(len(left_rows), 1))


def _standardize_columns(
    values: np.ndarray, reference: np.ndarray, rows: np.ndarray | slice
) -> np.ndarray:
    """Returns a sample of the columns of `values[rows]`, standardized like those of `reference`."""
    matrix, sample = (parts.flatten_rows(parts.split_fields(v)[0]) for v in (values, reference))
    sample = np.ma.masked_invalid(sample[:: len(sample) // 1000 | 1].astype(float))
    mean, deviation = sample.mean(axis=0).filled(0), sample.std(axis=0).filled(0)
    columns = np.flatnonzero(deviation)
    columns = columns[:: len(columns) // _MAX_SAMPLE_COLUMNS + 1]
    selected = matrix[np.ix_(np.arange(len(matrix))[rows], columns)]
    return np.nan_to_num((selected - mean[columns]) / deviation[columns]).clip(-10, 10)
