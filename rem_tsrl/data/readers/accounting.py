"""Accounts for the steps and rewards of a source that agents do not train on.

An episode's last step has no next observation in many formats, so it is a transition only if it
is terminal. Where those steps hold a task's whole reward signal, they are made terminal.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from rem_tsrl.data.dataset import Dataset, format_count_note
from rem_tsrl.data.episode import Episode


def has_only_last_rewards(rewards: np.ndarray, last_rewards: np.ndarray) -> bool:
    """Returns whether training would see a constant reward, although a last step's differs.

    Args:
        rewards: The rewards of the transitions, shape (N,).
        last_rewards: The rewards of the last steps that are not transitions, shape (M,).
    """
    if not len(rewards) or (len(rewards) == 1 and rewards[0] != 0):
        return False
    return bool((rewards == rewards[0]).all() and (last_rewards != rewards[0]).any())


def audit_steps(
    rewards: np.ndarray,
    usable: np.ndarray,
    is_last: np.ndarray,
    last_reward: str,
    format_note: Callable[[str, np.ndarray], list[str]],
) -> tuple[np.ndarray, list[str]]:
    """Decides whether the last steps become terminal, and reports every step that stays unused.

    Args:
        rewards: Shape (N,). A step with a NaN reward is left for the reader to report.
        usable: Whether each step is a transition, shape (N,).
        is_last: Whether each step ends an episode and lacks no value, shape (N,).
        last_reward: The `--last_reward` option.
        format_note: Returns the note for a description and the indices of the steps.

    Returns:
        Whether each step must become terminal, shape (N,), and the notes.
    """
    is_unused = ~usable & ~np.isnan(rewards)
    is_candidate = is_unused & is_last
    notes = []
    if not last_reward and has_only_last_rewards(rewards[usable], rewards[is_candidate]):
        last_reward = "train"
        notes += format_note(
            "last steps that are made terminal, because no other step's reward varies "
            "(--last_reward ignore leaves them out)",
            np.flatnonzero(is_candidate),
        )
    is_terminal = is_candidate & (last_reward == "train")
    is_unused &= ~is_terminal
    # Every recording stops somewhere, so its very last step alone matters only for a large reward.
    if usable[:-1].all() and abs(rewards[-1]) <= 2 * np.abs(rewards[:-1]).max(initial=0):
        return is_terminal, notes
    reward_sum = rewards[is_unused].sum(dtype=float)
    description = f"steps that are not trained on, whose rewards sum to {reward_sum:g}"
    if not last_reward and rewards[is_candidate].any():
        description += " (--last_reward train makes each episode's last step terminal)"
    return is_terminal, notes + format_note(description, np.flatnonzero(is_unused))


def audit_episodes(dataset: Dataset, episodes: Sequence[Episode], last_reward: str) -> Dataset:
    """Returns `dataset` after `audit_steps`, with notes that locate steps by episode index.

    Args:
        dataset: A dataset that is stored by episode.
        episodes: All its episodes, of which only the rewards and flags are read.
        last_reward: The `--last_reward` option.
    """
    if all(episode.usable.all() for episode in episodes):
        return dataset
    stops = np.cumsum([len(episode) for episode in episodes])

    def format_note(description: str, steps: np.ndarray) -> list[str]:
        indices = np.searchsorted(stops, steps, "right").tolist()
        return format_count_note(description, indices, "episode")

    is_terminal, notes = audit_steps(
        np.concatenate([episode.rewards for episode in episodes]),
        np.concatenate([episode.usable for episode in episodes]),
        np.isin(np.arange(stops[-1]), stops - 1),
        last_reward,
        format_note,
    )
    if is_terminal.any():
        dataset = dataset.map_episodes(_mark_last_step_terminal, dataset.task)
    return dataset.add_notes(notes)


def _mark_last_step_terminal(episode: Episode) -> Episode:
    """Makes the last step terminal if it has no successor."""
    terminal = episode.terminal.copy()
    terminal[-1:] |= ~episode.has_successor[-1:]
    return dataclasses.replace(episode, terminal=terminal)


def create_stub_episode(rewards: np.ndarray, terminal: np.ndarray, has_final: bool) -> Episode:
    """Returns an episode with rewards and flags, whose observations and actions are empty.

    Args:
        rewards: Shape (T,).
        terminal: Shape (T,).
        has_final: Whether the source stores the observation after the last step.
    """
    empty = np.empty((len(rewards) + 1, 0), np.float32)
    has_successor = np.arange(1, len(empty)) < len(rewards) + has_final
    return Episode(empty, empty[1:], rewards, terminal, has_successor)
