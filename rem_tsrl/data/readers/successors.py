"""Splits flat rows into episodes, and determines which rows have a valid successor."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import action_metadata
from rem_tsrl.data.dataset import Dataset, Locations
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.readers import accounting


class Rows(NamedTuple):
    """N steps that have not been split into episodes.

    Attributes:
        observations: Shape (N, ...), as `parts.pack_observations` stores them.
        actions: Shape (N, ...), as `parts.pack_actions` stores them.
        rewards: Shape (N,).
        terminal: Whether the step stops bootstrapping and ends its episode, shape (N,).
        truncated: Whether the recording stops although the process would continue, shape (N,).
        row_numbers: Each row's location in its file, as in `Locations.numbers`, shape (N,).
        successors: The stored next observations. If None, each row leads to the following one.
        complete: False where a row lacks a value, shape (N,). None if no row does.
        has_successor: False where the next observation is known to be invalid, shape (N,).
        absorbing: Whether a step stops bootstrapping although its episode continues, shape (N,).
        propensities: The source's values of `--propensity_key`, shape (N,) or (N, actions).
        action_masks: Its values of `--action_mask_key`, shape (N, actions).
        next_action_masks: Those of the successors. If None, each is the following row's.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminal: np.ndarray
    truncated: np.ndarray
    row_numbers: np.ndarray
    successors: np.ndarray | None = None
    complete: np.ndarray | None = None
    has_successor: np.ndarray | None = None
    absorbing: np.ndarray | None = None
    propensities: np.ndarray | None = None
    action_masks: np.ndarray | None = None
    next_action_masks: np.ndarray | None = None

    @property
    def done(self) -> np.ndarray:
        """Whether each row is terminal or truncated, shape (N,)."""
        return self.terminal | self.truncated

    def select(self, indices: np.ndarray) -> "Rows":
        """Returns some of the rows.

        Args:
            indices: Their indices or a mask, shape (M,).
        """
        return Rows._make(None if field is None else field[indices] for field in self)


def create_dataset(
    name: str,
    rows: Rows,
    task: specs.Task,
    unit: str,
    *,
    false_at_terminals: bool = False,
    files: tuple[str, ...] = (),
    last_reward: str = "",
) -> Dataset:
    """Returns the episodes of `rows`, with a note for each kind of repair.

    Args:
        name: The dataset's name in messages.
        rows: The steps. Shuffled rows are reordered if their successors identify the order.
        task: The parts of the observations and actions.
        unit: What `rows.row_numbers` counts: "row" or "line".
        false_at_terminals: Whether the successors of terminal rows are known to be invalid.
        files: The names of the source files, if there are several.
        last_reward: The `--last_reward` option.
    """
    ordered, notes = True, list[str]()
    if rows.successors is not None and _is_majority(find_breaks(rows)[:-1][~rows.done[:-1]]):
        order = _find_linked_order(rows)
        if ordered := order is not None:
            rows = rows.select(order)
        repair = "are joined again by their successors" if ordered else "each counts by itself"
        notes.append(f"its rows are out of order, and {repair}")
    locations = Locations(unit, rows.row_numbers, files)
    if rows.successors is None:
        is_last = np.append(rows.done[:-1], True)
        has_successor = ~is_last
    else:
        breaks = find_breaks(rows)
        is_last = breaks | rows.done
        has_successor = _find_valid_successors(rows, breaks, false_at_terminals)
        for description, mask in [
            ("false successors, which are not used", ~has_successor),
            (
                "episodes that end where a successor is not the next row",
                (breaks & ~rows.done)[:-1] & ordered,
            ),
        ]:
            notes += locations.format_count_note(description, np.flatnonzero(mask))
    terminal = rows.terminal if rows.absorbing is None else rows.terminal | rows.absorbing
    next_observations = rows.observations if rows.successors is None else rows.successors
    is_complete = np.ones_like(terminal)
    if rows.complete is not None:  # Incomplete rows stay in their episode, but are not usable.
        is_complete = rows.complete
        shift = -1 if rows.successors is None else 0
        has_successor &= is_complete & np.roll(find_complete_rows(next_observations), shift)
    terminal = terminal & is_complete
    if rows.action_masks is not None:
        if not ordered and rows.next_action_masks is None:
            raise errors.InputError(
                "its rows are out of order, so --action_mask_key needs the successors' masks too, "
                "under the same key with the prefix next_"
            )
        rows, task = _convert_masks(rows, task, is_last, locations)
        assert rows.next_action_masks is not None
        has_successor &= terminal | rows.next_action_masks.any(axis=1)
    becomes_terminal, step_notes = accounting.audit_steps(
        rows.rewards,
        terminal | has_successor,
        is_last & is_complete,
        last_reward,
        locations.format_count_note,
    )
    terminal |= becomes_terminal
    steps = rows.actions, terminal | has_successor, locations.format_row
    propensities, masks = rows.propensities, rows.action_masks
    if propensities is not None:
        propensities = action_metadata.convert_propensities(task, propensities, *steps)
    if masks is not None:
        action_metadata.check_actions_allowed(masks, *steps)
    episodes = [
        Episode(  # Without stored successors, the last observation is repeated as padding.
            _append_final(rows.observations, next_observations, start, stop),
            rows.actions[start:stop],
            rows.rewards[start:stop],
            terminal[start:stop],
            has_successor[start:stop],
            propensities=None if propensities is None else propensities[start:stop],
            action_masks=(
                None if masks is None else _append_final(masks, rows.next_action_masks, start, stop)
            ),
        )
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(is_last) + 1)])
    ]
    dataset = Dataset.from_episodes(episodes, name, task=task, ordered=ordered, locations=locations)
    return dataset.add_notes(notes + step_notes)


def find_complete_rows(values: np.ndarray) -> np.ndarray:
    """Returns whether each row is free of NaN, shape (N,).

    Args:
        values: Shape (N, ...).
    """
    return ~np.isnan(values).reshape(len(values), -1).any(axis=1)


def find_breaks(rows: Rows) -> np.ndarray:
    """Returns whether each row's successor differs from the next row's observation, shape (N,).

    Args:
        rows: N steps with stored successors. The last one always counts as a break.
    """
    assert rows.successors is not None
    return np.append(_find_unequal_rows(rows.successors[:-1], rows.observations[1:]), True)


def _append_final(values: np.ndarray, next_values: Any, start: int, stop: int) -> np.ndarray:
    """Returns an episode's rows of `values`, followed by its last row of `next_values`."""
    return np.concatenate([values[start:stop], next_values[stop - 1 : stop]])


def _convert_masks(
    rows: Rows, task: specs.Task, is_last: np.ndarray, locations: Locations
) -> tuple[Rows, specs.Task]:
    """Makes both masks boolean, with no action allowed where unknown, and adds unlogged labels."""
    masks = action_metadata.convert_action_masks(rows.action_masks, locations.format_row)
    final_masks = np.zeros_like(masks)
    if rows.next_action_masks is not None:
        if rows.next_action_masks.size != masks.size:
            raise errors.InputError("--action_mask_key and its next_ array differ in shape")
        final_masks = action_metadata.convert_action_masks(
            rows.next_action_masks, locations.format_row
        )
    next_masks = np.where(is_last[:, None], final_masks, np.roll(masks, -1, axis=0))
    columns = action_metadata.find_action_columns(task, masks.shape[1], "action_mask_key")
    actions = columns[rows.actions].astype(np.int32) if task.actions[0].labels else rows.actions
    rows = rows._replace(actions=actions, action_masks=masks, next_action_masks=next_masks)
    return rows, action_metadata.enable_action_masks(task, masks.shape[1])


def _find_unequal_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left != right).any(axis=tuple(range(1, left.ndim)))


def _is_majority(mask: np.ndarray) -> bool:
    return 2 * mask.sum() > len(mask)


def _find_valid_successors(rows: Rows, breaks: np.ndarray, false_at_terminals: bool) -> np.ndarray:
    """Excludes successors that were made by shifting, and so lead into the next episode."""
    assert rows.successors is not None
    # One terminal row that leads to the next episode's start invalidates all terminal rows.
    false_at_terminals |= bool((rows.terminal & ~breaks).any())
    is_valid = ~(rows.terminal & false_at_terminals)
    if not breaks[:-1].any():
        if rows.done[:-1].any():
            is_valid &= ~rows.truncated
        equal_rows = np.flatnonzero(~_find_unequal_rows(rows.observations, rows.successors[-1:]))
        if equal_rows.tolist() == [0] and len(is_valid) > 2:  # `np.roll` wrapped row 0 around.
            is_valid[-1] = False
    return is_valid if rows.has_successor is None else is_valid & rows.has_successor


def _find_linked_order(rows: Rows) -> np.ndarray | None:
    """Returns the permutation that puts each row before its successor, if most have just one."""
    assert rows.successors is not None
    row_count = len(rows.observations)
    states = np.ascontiguousarray(np.concatenate([rows.observations, rows.successors]))
    state_bytes = states.reshape(2 * row_count, -1).view(np.uint8)
    _, ids = np.unique(state_bytes.view(f"V{state_bytes.shape[1]}").ravel(), return_inverse=True)
    state_ids, successor_ids = np.split(ids, 2)
    continues = ~rows.done
    state_counts = np.bincount(state_ids, minlength=len(ids))
    successor_counts = np.bincount(successor_ids[continues], minlength=len(ids))
    is_linked = continues & ((state_counts == 1) & (successor_counts == 1))[successor_ids]
    if not _is_majority(is_linked[continues]):
        return None
    row_by_id = np.zeros(len(ids), int)
    row_by_id[state_ids] = np.arange(row_count)
    next_rows = np.where(is_linked, row_by_id[successor_ids], -1).tolist()
    first_rows = np.setdiff1d(np.arange(row_count), next_rows).tolist()
    order: dict[int, None] = {}  # An ordered set.
    for row in [*first_rows, *range(row_count)]:  # The second range reaches the cycles.
        while row >= 0 and row not in order:
            order[row] = None
            row = next_rows[row]
    return np.array(list(order))
