"""The description of a task and of a batch, which readers, environments and agents share."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

from rem_tsrl import errors

MAX_HISTORY = 64
MAX_LABELS = 1000
MAX_ACTION_COLUMNS = 1000
MAX_INPUTS = 20_000
MAX_PIXELS = 1_000_000
VECTOR = "vector"  # The key of the concatenated non-image parts, where there are also images.
_MAX_LISTED_ITEMS = 8


class Part(NamedTuple):
    """One component of an observation or an action.

    Attributes:
        name: Its key or column name. Empty if the source is one plain array.
        kind: For an observation, "vector", "picture" (an image) or "category". For an action,
            "continuous", "switch" (binary) or "label" (categorical).
        shape: The shape of one step's value, as the source held it.
        labels: The possible values of a category, switch or label. Their indices are stored.
        dtype: The stored type of an image.
    """

    name: str
    kind: str
    shape: tuple[int, ...] = ()
    labels: tuple[Any, ...] = ()
    dtype: str = "float32"

    @property
    def size(self) -> int:
        """The number of elements in one step's value."""
        return math.prod(self.shape)

    @property
    def channels_first(self) -> bool:
        """Whether it is an image whose source shape is (channels, height, width)."""
        shape = self.shape
        return self.kind == "picture" and len(shape) == 3 and shape[0] <= 4 < shape[1] == shape[2]

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """An image's (height, width, channels)."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)[:3]

    @property
    def has_index_labels(self) -> bool:
        """Whether each label equals its index."""
        return self.labels == tuple(range(len(self.labels)))

    def __str__(self) -> str:
        shape = f" {self.shape}" if self.shape else ""
        label_count = f" of {len(self.labels)}" if self.kind in ("category", "label") else ""
        description = f"{self.kind}{label_count}{shape}"
        return f"{self.name} ({description})" if self.name else description


@dataclasses.dataclass(frozen=True)
class Task:
    """A policy's inputs and outputs.

    Attributes:
        observations: The parts of an observation.
        actions: The parts of an action.
        history: The number of observations in an input, including the current one. The actions
            between them are included too, unless `stacked`.
        stacked: Whether the history is a stack of frames without actions, as in Atari.
        game_scores: Whether rewards are game scores, which default presets clip.
        dict_actions: Whether the source held its actions as a dict of arrays.
        never_taken: Indices in an encoded action of labels that are absent from the dataset.
        ignored: Indices of the vector's columns that are excluded from an agent's input.
        rate_limited: Whether actions are rate-limited, so a policy stores its previous action.
        resized: Whether `--image_size` resized the images, so a policy resizes its inputs too.
        min_on_steps: For each action column, the steps for which it stays on once it is on, or ()
            if there is no such limit.
        min_off_steps: Likewise, the steps for which it stays off.
        has_action_masks: Whether the dataset states which discrete actions each step allows.
    """

    observations: tuple[Part, ...] = ()
    actions: tuple[Part, ...] = ()
    history: int = 1
    stacked: bool = False
    game_scores: bool = False
    dict_actions: bool = False
    never_taken: tuple[int, ...] = ()
    ignored: tuple[int, ...] = ()
    rate_limited: bool = False
    resized: bool = False
    min_on_steps: tuple[int, ...] = ()
    min_off_steps: tuple[int, ...] = ()
    has_action_masks: bool = False

    def replace_history(self, history: int) -> "Task":
        """Returns the task with another history length.

        Args:
            history: The new length. 0 keeps the current one.
        """
        if history in (0, self.history):
            return self
        return dataclasses.replace(self, history=history, stacked=False)

    @property
    def memory_length(self) -> int:
        """The number of past steps in a policy's memory."""
        dwell_times = *self.min_on_steps, *self.min_off_steps
        return max(self.history - 1, int(self.rate_limited), *dwell_times)

    @functools.cached_property
    def images(self) -> tuple[Part, ...]:
        """The observation parts that are images."""
        return tuple(part for part in self.observations if part.kind == "picture")

    @functools.cached_property
    def vectors(self) -> tuple[Part, ...]:
        """The other observation parts, which are stored as one vector."""
        return tuple(part for part in self.observations if part.kind != "picture")

    @functools.cached_property
    def field_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The stored shapes of one observation: the vector's, if any, and then each image's."""
        image_shapes = tuple(part.frame_shape for part in self.images)
        width = sum(part.size for part in self.vectors)
        return ((width,), *image_shapes) if width else image_shapes

    @functools.cached_property
    def observation_levels(self) -> tuple[int, ...]:
        """The number of categories of each column of the vector, or 0 if it is numeric."""
        return tuple(len(part.labels) for part in list_column_parts(self.vectors))

    @functools.cached_property
    def action_levels(self) -> tuple[int, ...]:
        """The number of labels of each action column, or 0 if it is continuous."""
        return tuple(len(part.labels) for part in list_column_parts(self.actions))

    @property
    def discrete(self) -> bool:
        """Whether an action is a single discrete column."""
        part = self.actions[0]
        return len(self.actions) == part.size == 1 and part.kind != "continuous"

    @property
    def mixed(self) -> bool:
        """Whether an action has several columns, of which at least one is discrete."""
        return not self.discrete and any(self.action_levels)

    @property
    def continuous_size(self) -> int:
        """The number of continuous action columns."""
        return self.action_levels.count(0)

    @property
    def action_size(self) -> int:
        """The length of an encoded action: the continuous columns, then the others one-hot."""
        return self.continuous_size + sum(self.action_levels)

    @property
    def one_hot_ranges(self) -> list[tuple[int, int]]:
        """The (start, stop) indices of each one-hot group in an encoded action."""
        sizes = [self.continuous_size, *filter(None, self.action_levels)]
        return list(itertools.pairwise(itertools.accumulate(sizes)))

    @property
    def state_size(self) -> int:
        """The length of one step's encoded vector: the numbers, then each category one-hot."""
        return len(self.state_columns)

    @functools.cached_property
    def state_columns(self) -> tuple[int, ...]:
        """The index of the stored column that each entry of the encoded vector comes from."""
        ignored = set(self.ignored)
        levels = [(i, count) for i, count in enumerate(self.observation_levels) if i not in ignored]
        numeric = (i for i, count in levels if not count)
        return (*numeric, *(i for i, count in levels for _ in range(count)))

    @property
    def input_size(self) -> int:
        """The length of an agent's input vector, including history."""
        past_step_size = 0 if self.stacked else self.state_size + self.action_size + 1
        return self.state_size + (self.history - 1) * past_step_size

    def __str__(self) -> str:
        observations, actions = format_list(self.observations), format_list(self.actions)
        return f"observations {observations}, and actions {actions}"


def format_list(items: Any) -> str:
    """Returns the first few items, separated by commas, and the number omitted.

    Args:
        items: A sequence or an array.
    """
    text, omitted = ", ".join(map(str, items[:_MAX_LISTED_ITEMS])), len(items) - _MAX_LISTED_ITEMS
    return f"{text} and {omitted} more" if omitted > 0 else text


def list_column_parts(parts: tuple[Part, ...]) -> list[Part]:
    """Returns the part that each column belongs to.

    Args:
        parts: Parts that are flattened and concatenated.
    """
    return [part for part in parts for _ in range(part.size)]


def get_column_names(parts: tuple[Part, ...]) -> list[str]:
    """Returns the name of each column, such as "position[2]". Unnamed columns are numbered.

    Args:
        parts: Parts that are flattened and concatenated.
    """
    names = [f"{p.name}[{i}]" if p.shape else p.name for p in parts for i in range(p.size)]
    return names if parts and parts[0].name else list(map(str, range(len(names))))


def find_column_index(name: str, names: list[str]) -> int:
    """Returns the index of a column, ignoring case, or raises `InputError`.

    Args:
        name: The name that the user gave.
        names: All column names.
    """
    folded_names = list(map(str.casefold, names))
    if name.casefold() not in folded_names:
        raise errors.create_unknown_name_error("column", name, names)
    return folded_names.index(name.casefold())


def create_atari_task(actions: tuple[Part, ...] = ()) -> Task:
    """Returns the task of the DQN Replay dataset: stacks of four 84 x 84 frames.

    Args:
        actions: The game's action part, if it is known.
    """
    screen = Part("", "picture", (84, 84), dtype="uint8")
    return Task((screen,), actions, history=4, stacked=True, game_scores=True)


def create_discrete_action(count: int = 0) -> tuple[Part, ...]:
    """Returns the parts of an action that is one index.

    Args:
        count: The number of actions. With 0, `compute_statistics` infers it from the dataset.
    """
    return (Part("", "label", labels=tuple(range(count))),)


class NStep(NamedTuple):
    """The parameters of n-step transitions.

    Attributes:
        steps: The maximum number of steps in a transition.
        gamma: The discount factor between those steps.
    """

    steps: int = 1
    gamma: float = 1.0


ONE_STEP = NStep()


class Transitions(NamedTuple):
    """A batch of B transitions in the data's units, from `Dataset.iterate_batches`.

    Attributes:
        observation: (B, ...) observations, or a dict of them.
        action: (B, ...) actions, or a dict of them.
        reward: (B,) the discounted sum of the rewards of each transition's m steps.
        discount: (B,) gamma**m, or 0 if the last step is terminal.
        next_observation: The observations m steps later.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any


class Batch(NamedTuple):
    """A batch of B normalized transitions, as agents receive it.

    Attributes:
        observation: (B, ...) standardized vectors or images or, if there are several, a dict.
        action: (B,) indices for a discrete task, or else (B, action_size) encoded, in [-1, 1].
        reward: (B,) the discounted sum of the normalized rewards of each transition's m steps.
        discount: (B,) gamma**(m - 1), or 0 at a terminal step. The agent applies the last gamma.
        next_observation: The observations m steps later.
        has_successor: (B,) 0 where `next_observation` is padding, which follows a terminal step.
        episode_quality: (B,) the episode's return: 1 for the dataset's best, 0 for the lower bound.
        next_action: The behavior policy's action at `next_observation`.
        has_next_action: (B,) 0 where the dataset has no such action.
        action_mask: (B, action_size) whether each action is allowed, if `Task.has_action_masks`.
        next_action_mask: Likewise, at `next_observation`.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    has_successor: Any
    episode_quality: Any
    next_action: Any = None
    has_next_action: Any = None
    action_mask: Any = None
    next_action_mask: Any = None
