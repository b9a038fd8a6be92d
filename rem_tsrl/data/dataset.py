"""A dataset: shards of episodes that can be read repeatedly, always in the same order."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from rem_tsrl import errors, specs
from rem_tsrl.data import action_metadata, parts
from rem_tsrl.data.episode import Episode

_MAX_OPEN_SHARDS = 64  # More than the 50 checkpoints of an Atari run, so all are read at once.
_FILE_STRIDE = 1 << 40


class Shard(NamedTuple):
    """A part of a dataset. Calling it yields its episodes, and names it in any error.

    Attributes:
        name: The name in error messages.
        read: Returns the episodes, the same on each call.
        size: The size in bytes, if known. It fingerprints content that has not been read.
        episodes: The number of episodes, if the format states it.
        steps: The approximate number of steps, if the format states it.
    """

    name: str
    read: Callable[[], Iterable[Episode]]
    size: int = 0
    episodes: int | None = None
    steps: float | None = None

    def __call__(self) -> Iterator[Episode]:
        with wrap_read_errors(self.name):
            yield from self.read()


class Locations(NamedTuple):
    """The location in the source of each step, in the order of iteration.

    Attributes:
        unit: "line" or "row".
        numbers: (steps,) line or row numbers, plus the index in `files` times 2**40.
        files: The file names, if there are several.
    """

    unit: str
    numbers: np.ndarray
    files: tuple[str, ...] = ()

    def select_rows(self, rows: Any) -> "Locations":
        """Returns the locations of some rows.

        Args:
            rows: Indices, a slice or a mask.
        """
        return self._replace(numbers=self.numbers[rows])

    def assign_file(self, index: int, files: tuple[str, ...]) -> "Locations":
        """Returns these locations as locations in one of several files.

        Args:
            index: The index of their file in `files`.
            files: The names of all files.
        """
        return Locations(self.unit, self.numbers + index * _FILE_STRIDE, files)

    def get_file_index(self, rows: Any) -> Any:
        """Returns the index in `files` of each row's file.

        Args:
            rows: An index, indices, a slice or a mask.
        """
        return self.numbers[rows] // _FILE_STRIDE

    def format_number(self, number: int, row: int = 0) -> str:
        """Returns a location such as "a.csv line 7".

        Args:
            number: The line or row number.
            row: The index of any row in the same file.
        """
        file_name = f"{self.files[self.get_file_index(row)]} " if self.files else ""
        return f"{file_name}{self.unit} {number % _FILE_STRIDE}"

    def format_row(self, row: int) -> str:
        """Returns a row's location, such as "a.csv line 7".

        Args:
            row: The row's index.
        """
        return self.format_number(self.numbers[row], row)

    def format_count_note(self, description: str, rows: Any) -> list[str]:
        """Returns one note with the count and first locations of `rows`, or none if it is empty.

        Args:
            description: What the rows have in common.
            rows: Their indices.
        """
        if self.files:
            return format_count_note(description, list(map(self.format_row, rows)))
        return format_count_note(description, self.numbers[rows], self.unit)


class TableReport(NamedTuple):
    """What the table reader reports besides episodes. Several reports add up field by field.

    Attributes:
        problems: Errors that make the episodes unfit for training.
        missing_roles: Each missing role, "action" or "reward", with instructions for supplying it.
        empty_columns: Observed columns without any value, which are filled with 0.
        columns: Each column's name and a summary of its values, if no action is named.
        violation_count: The number of rows that violate the constraint `keep`.
        checked_row_count: The number of rows on which the constraint was evaluated.
        units: Column names and their units, from units rows and headers.
        row_count: The number of rows in the table.
        missing_rows: Column names, and the number of rows in which each is missing.
        time_zones: For each dated table, an IANA name, an offset such as "-0600", or "" if its
            times have no zone.
    """

    problems: tuple[str, ...] = ()
    missing_roles: tuple[tuple[str, str], ...] = ()
    empty_columns: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()
    violation_count: int = 0
    checked_row_count: int = 0
    units: tuple[tuple[str, str], ...] = ()
    row_count: int = 0
    missing_rows: tuple[tuple[str, int], ...] = ()
    time_zones: tuple[str, ...] = ()


class Columns(NamedTuple):
    """A dataset's column names.

    Attributes:
        observations: The names of the columns of the observation vector.
        actions: The names of the action columns.
    """

    observations: list[str]
    actions: list[str]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Episodes and their metadata. Iterating yields every `Episode`, shard after shard.

    Attributes:
        name: The source's name in messages.
        shards: The parts that can be read independently.
        env: The environment that the source implies, if any.
        task: The task, as far as the reader can state it. `infer_task` completes it.
        has_rewards: Whether the source has rewards. If not, the episodes hold zeros.
        clipped_rewards: Whether rewards were clipped, so that returns are not game scores.
        checkpoints: Whether shard i is the i-th checkpoint of the behavior policy's training.
        ordered: If false, each episode is one transition of an unknown episode.
        notes: What the reader dropped, repaired or ignored.
        locations: The location of each step in the source, if known.
        outliers: "refuse" or "keep", as in `DataOptions`.
        reward: The formula that computed the rewards, if any.
        reward_offset: The number that has been added to every reward.
        keep: The constraint, as a SQL condition, if any.
        sample_period: The usual number of seconds between rows, if times are dates.
        period: The first and last timestamp of the usable transitions, in epoch seconds.
        gappy: Observed columns whose missing cells cause transitions to be dropped.
        imputed_columns: The columns that `filled` has forward-filled.
        is_table: Whether the source is a table.
        table_report: What the table reader reports.
        refill: Reads the source again with the given columns forward-filled.
    """

    name: str
    shards: Sequence[Shard]
    env: str = ""
    task: specs.Task = specs.Task()
    has_rewards: bool = True
    clipped_rewards: bool = False
    checkpoints: bool = False
    ordered: bool = True
    notes: tuple[str, ...] = ()
    locations: Locations | None = None
    outliers: str = "refuse"
    reward: str = ""
    reward_offset: float = 0.0
    keep: str = ""
    sample_period: float = 0
    period: tuple[float, float] | None = None
    gappy: tuple[str, ...] = ()
    imputed_columns: tuple[str, ...] = ()
    is_table: bool = False
    table_report: TableReport = TableReport()
    refill: Callable[[Collection[str]], "Dataset"] | None = None

    @classmethod
    def from_episodes(
        cls, episodes: Sequence[Episode], name: str = "episodes", **attributes: Any
    ) -> "Dataset":
        """Returns a dataset of episodes in memory.

        Args:
            episodes: The episodes.
            name: The name in messages.
            **attributes: Other attributes of the dataset.
        """
        checksum = zlib_ng.crc32(b"".join(episode.rewards.tobytes() for episode in episodes))
        shards = create_indexed_shards(name, len(episodes), episodes.__getitem__, checksum)
        return cls(name, shards, **attributes)

    def __iter__(self) -> Iterator[Episode]:
        return itertools.chain.from_iterable(shard() for shard in self.shards)

    @property
    def columns(self) -> Columns:
        """The names of the observation vector's columns and of the action columns."""
        task = self.infer_task()
        return Columns(specs.get_column_names(task.vectors), specs.get_column_names(task.actions))

    def infer_task(self, sample: Episode | None = None) -> specs.Task:
        """Returns `task`, with any parts that the reader did not state inferred from an episode.

        Args:
            sample: The episode to use. By default, the first with a step.
        """
        observations, actions = self.task.observations, self.task.actions
        if not (observations and actions):
            if (sample := sample or next(filter(len, self), None)) is None:
                raise errors.InputError(f"{self.name}: there is no episode with a step in it")
            fields = parts.split_fields(sample.observations)
            observations = observations or tuple(
                parts.infer_observation_part(name, field.shape[1:], field.dtype)
                for name, field in zip(sample.observations.dtype.names or [""], fields, strict=True)
            )
            action = parts.infer_action_part("", sample.actions.shape[1:], sample.actions.dtype)
            actions = actions or (action,)
        task = dataclasses.replace(self.task, observations=observations, actions=actions)
        if sample is None or sample.action_masks is None or task.has_action_masks:
            return task
        return action_metadata.enable_action_masks(task, sample.action_masks.shape[1])

    def to_arrays(self) -> dict[str, Any]:
        """Loads all N usable transitions into NumPy arrays, in stored order and the data's units.

        Observations that the source held as a dict are a dict, a table's are an (N, columns) matrix
        in the order of `columns.observations`, and Atari's are (N, 84, 84, 4) stacks with the
        oldest frame first. Actions have the form that `policy.act` returns.

        Returns:
            A dict of `observations`, `actions`, `rewards` (N,), `next_observations`, `terminals`
            (N,) and `timeouts` (N,). `timeouts` marks a step that is not terminal, but is the last
            before an episode's end or a gap. Where the source has no observation after a terminal
            step, `next_observations` holds padding. Unless `has_rewards`, `rewards` is absent.
        """
        from rem_tsrl.data import batches  # It imports JAX.

        return batches.load_arrays(self)

    def iterate_batches(
        self,
        batch_size: int,
        seed: int = 0,
        n_step: int = 1,
        *,
        gamma: float = 1.0,
        data_memory_gb: float = 3.0,
    ) -> Iterator[specs.Transitions]:
        """Samples batches of transitions without end, uniformly and with replacement.

        A transition covers m <= `n_step` steps: fewer only where a terminal step, the episode's end
        or a gap comes first. `reward` is r[0] + gamma * r[1] + ... + gamma**(m - 1) * r[m - 1].
        `discount` is gamma**m, or 0 if the last step is terminal. The TD target is therefore
        `reward + discount * value(next_observation)`. Unless `has_rewards`, `reward` is 0.

        Args:
            batch_size: The number of transitions in a batch.
            seed: The random seed. Equal arguments give equal batches.
            n_step: The maximum number of steps in a transition.
            gamma: The discount factor. With the default, `discount` is 0 or 1.
            data_memory_gb: The size limit of the replay buffer, which is on JAX's default device.
                A larger dataset streams through it, every transition for equally long.

        Returns:
            An iterator of batches of read-only NumPy arrays, in the forms and units of `to_arrays`.
        """
        from rem_tsrl.data import batches  # It imports JAX.

        options = batches.BatchOptions(batch_size=batch_size, seed=seed, n_step=n_step, gamma=gamma)
        return batches.iterate_batches(self, options, data_memory_gb * 1e9)

    def filled(self, names: Collection[str]) -> "Dataset":
        """Returns the dataset with some columns forward-filled from their last valid value.

        Args:
            names: Observed columns, in any case. Those that are not in `gappy` are skipped.
        """
        folded_names = set(map(str.casefold, names))
        selected = [name for name in self.gappy if name.casefold() in folded_names]
        if not (selected and self.refill):
            return self
        imputed = self.refill(selected)
        fields = "shards", "notes", "gappy", "refill", "period", "table_report"
        changes = {field: getattr(imputed, field) for field in fields}
        imputed_columns = (*self.imputed_columns, *selected)
        return dataclasses.replace(self, **changes, imputed_columns=imputed_columns)

    def apply_transform(self, transform: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        """Returns `transform(self)`, such that `filled` applies `transform` again.

        Args:
            transform: A function that changes a dataset's shards or notes.
        """
        if not self.gappy:
            return transform(self)
        return dataclasses.replace(
            transform(self), refill=lambda names: self.filled(names).apply_transform(transform)
        )

    def map_episodes(self, function: Callable[[Episode], Episode], task: specs.Task) -> "Dataset":
        """Returns a dataset that converts each episode when it is read.

        Args:
            function: Converts one episode.
            task: The task of the converted episodes.
        """

        def map_shard(shard: Shard) -> Shard:
            return shard._replace(read=lambda: map(function, shard.read()))

        return self.apply_transform(
            lambda d: dataclasses.replace(d, shards=list(map(map_shard, d.shards)), task=task)
        )

    def add_notes(self, notes: Iterable[str]) -> "Dataset":
        """Returns the dataset with more notes.

        Args:
            notes: The notes to append.
        """
        added = tuple(notes)
        return self.apply_transform(lambda d: dataclasses.replace(d, notes=d.notes + added))

    def print_notes(self, extra_notes: Iterable[str] = ()) -> None:
        """Prints the notes to standard error.

        Args:
            extra_notes: Notes to print after the dataset's.
        """
        for note in (*self.notes, *extra_notes):
            print(f"{self.name}: {note}", file=sys.stderr)

    def interleave_episodes(self) -> Iterator[Episode]:
        """Yields every episode once, reading up to 64 shards at an equal rate of steps."""
        order = np.arange(len(self.shards))
        if len(order) > _MAX_OPEN_SHARDS:
            np.random.RandomState(0).shuffle(order)
        unopened = ((index, self.shards[index]()) for index in order.tolist())
        heap = sorted((0, *entry) for entry in itertools.islice(unopened, _MAX_OPEN_SHARDS))
        while heap:
            step_count, index, episodes = heapq.heappop(heap)
            if (episode := next(episodes, None)) is not None:
                heapq.heappush(heap, (step_count + len(episode), index, episodes))
                yield episode
            elif entry := next(unopened, None):
                heapq.heappush(heap, (step_count, *entry))

    def select_host_shards(self, host_index: int, host_count: int) -> "Dataset":
        """Returns the part of the dataset that one host streams.

        Args:
            host_index: This host's index.
            host_count: The number of hosts.
        """
        if len(self.shards) < host_count:
            raise errors.InputError(
                f"{self.name} has {len(self.shards)} shards, too few to stream to "
                f"{host_count} hosts. Raise --data_memory_gb, or split it with "
                "`rem-tsrl convert`."
            )
        return self.apply_transform(
            lambda d: dataclasses.replace(d, shards=d.shards[host_index::host_count])
        )


def format_count_note(description: str, items: Sequence[Any], unit: str = "") -> list[str]:
    """Returns one note with the count and the first few of `items`, or none if it is empty.

    Args:
        description: What the items have in common.
        items: The items.
        unit: A word to put before the items, such as "line".
    """
    prefix = f"{unit} " if unit else ""
    note = f"{description}: {len(items)} ({prefix}{specs.format_list(items)})"
    return [note] if len(items) else []


def create_indexed_shards(
    name: str, count: int, read_episode: Callable[[int], Episode], size: int
) -> list[Shard]:
    """Returns shards for a source with random access to its episodes.

    Args:
        name: The source's name.
        count: The number of episodes.
        read_episode: Returns the episode at an index.
        size: The source's size in bytes, or a checksum.
    """
    return [
        Shard(name, functools.partial(map, read_episode, indices.tolist()), size, len(indices))
        for indices in np.array_split(np.arange(count), min(max(count, 1), _MAX_OPEN_SHARDS))
    ]


@contextlib.contextmanager
def wrap_read_errors(source: str) -> Iterator[None]:
    """Returns a context that converts any exception to an `InputError` with its cause.

    Args:
        source: The name that the message starts with.
    """
    try:
        yield
    except errors.MissingExtraError:
        raise
    except errors.InputError as error:
        if not str(error).startswith(source):
            error.args = (f"{source}: {error}",)
        raise
    except Exception as error:  # Each format's library has its own exception classes.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        prefix = "an entry is missing: " if isinstance(error, KeyError) else ""
        raise errors.InputError(f"{source}: {prefix}{cause}") from error
