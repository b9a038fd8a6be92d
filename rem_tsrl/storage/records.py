"""The typed content of a work directory's config.json and summary.json, in the current format."""

import json
from typing import Annotated, Any

import numpy as np
import pydantic

from rem_tsrl import specs
from rem_tsrl.storage.options import RunOptions

_AS_LIST = pydantic.PlainSerializer(np.ndarray.tolist)
_FloatArray = Annotated[
    np.ndarray, pydantic.PlainValidator(lambda values: np.asarray(values, np.float32)), _AS_LIST
]
_Mask = Annotated[
    np.ndarray, pydantic.PlainValidator(lambda values: np.asarray(values, bool)), _AS_LIST
]
# Settings are held as JSON returns them, so that a new record compares equal to a stored one.
_Settings = Annotated[
    dict[str, Any], pydantic.BeforeValidator(lambda values: json.loads(json.dumps(values)))
]


class Record(pydantic.BaseModel):
    """An immutable, validated record. Any object with its fields as attributes converts to it."""

    model_config = pydantic.ConfigDict(frozen=True, from_attributes=True, protected_namespaces=())


class DataRecord(Record):
    """The dataset that a run was trained on.

    Attributes:
        name: The dataset's path or catalogue name.
        options: The fields of `DataOptions` that the user set.
        fingerprint: The row count and CRC of the data as it was read.
        signature: `DatasetStatistics.signature`, which does not depend on the column layout, or
            None if it is unknown.
        streamed: Whether the dataset exceeded `data_memory_gb`.
        imputed_columns: The columns whose missing values were filled in.
        time_range: The first and last timestamp in epoch seconds, if the rows have dates.
        sample_period: The usual time between rows in seconds, or 0 if it is unknown.
        clipped_rewards: Whether the dataset follows the DQN Replay protocol.
    """

    name: str
    options: _Settings = {}
    fingerprint: str
    signature: tuple[float, ...] | None = None
    streamed: bool = False
    imputed_columns: tuple[str, ...] = ()
    time_range: tuple[float, float] | None = None
    sample_period: float = 0.0
    clipped_rewards: bool = False


class NormalizerRecord(Record):
    """The float32 arrays of a `Normalizer`, which documents them. Reading them needs no JAX."""

    observation_mean: tuple[_FloatArray, ...]
    observation_scale: tuple[_FloatArray, ...]
    action_low: _FloatArray
    action_high: _FloatArray
    reward_scale: _FloatArray
    reward_limit: _FloatArray
    horizon: _FloatArray
    mean_reward: _FloatArray
    worst_return: _FloatArray
    best_return: _FloatArray
    action_rate: _FloatArray
    lowest: _FloatArray
    highest: _FloatArray


class StructureRecord(Record):
    """The fields of a `SystemStructure`, which documents them. Masks are shaped (state_size,)."""

    plant_history: int
    state_history: int
    behavior_history: int
    behavior_has_memory: bool
    endogenous: _Mask
    possibly_endogenous: _Mask
    distinct: _Mask
    relevant: _Mask
    exogenous_share: float
    set_points: _Mask
    loops: tuple[tuple[int, int], ...] = ()


class CandidateRecord(Record):
    """One policy that policy selection may train.

    Attributes:
        name: The candidate's identifier, and the prefix of its checkpoint keys.
        description: A phrase that describes the candidate to the user.
        algo: The name of its agent or model-based policy.
        history: The number of observations that it receives.
        settings: The agent settings that override those of the run.
        requires_valid_model: True to train it only if the dynamics model passes validation, False
            to train it only if the model fails, and None to train it in either case.
        trust_region_radius: For a trust-region policy, the largest deviation from the behavior
            clone, in standard deviations of the behavior policy's noise.
        dynamics_model: The registered name of the only model that may evaluate it, if any.
        warm_start: The name of the candidate whose state it starts from, if any.
        leader_only: Whether it is trained only if `warm_start` outperforms all other candidates.
        enabled: False if it is never trained again. It keeps its index and can still be loaded.
        requires_estimator: Whether it is trained only if some estimator is valid, with or without
            a dynamics model.
        skip_rule: The name of the rule by which earlier verdicts make training it unnecessary.
    """

    name: str
    description: str
    algo: str
    history: int
    settings: _Settings
    requires_valid_model: bool | None = None
    trust_region_radius: float = 0.0
    dynamics_model: str = ""
    warm_start: str = ""
    leader_only: bool = False
    enabled: bool = True
    requires_estimator: bool = False
    skip_rule: str = ""


class CodeRecord(Record):
    """The user-defined code that a run trained.

    Attributes:
        python_version: The major and minor version of Python, on which the checksums depend.
        checksums: The checksum of each function and class, by its `module:name`.
    """

    python_version: str = ""
    checksums: dict[str, str] = {}

    def list_changes(self, current: "CodeRecord") -> list[str]:
        """Returns the names of the definitions that were edited, added or removed.

        Args:
            current: The record of the present code. If its Python version differs, the two cannot
                be compared, and the result is empty.
        """
        if self.python_version != current.python_version:
            return []
        return sorted({name for name, _ in self.checksums.items() ^ current.checksums.items()})


class RunConfig(Record):
    """The content of config.json: everything that is fixed when a run starts.

    Attributes:
        algo: `auto`, an agent's registered name, or `module:Class`.
        data: The training dataset.
        run: The settings that belong to no agent.
        agent: The value of every agent setting.
        explicit_settings: The names of the agent settings that the user set.
        task: The observations and actions of the policy.
        task_from_shapes: Whether `task` was derived from array shapes alone. It then does not
            state image dtypes or unlogged actions, and datasets are converted to its layout.
        normalizer: The conversion between the dataset's units and the agent's.
        candidates: The policies to select from. It is empty if the run trains a single agent.
        structure: The detected system structure, if dynamics models evaluate the candidates.
        model_steps: The number of updates of those dynamics models.
        code: The checksums of any user-defined agent and dynamics models.
    """

    algo: str
    data: DataRecord
    run: RunOptions
    agent: _Settings
    explicit_settings: tuple[str, ...] = ()
    task: specs.Task
    task_from_shapes: bool = False
    normalizer: NormalizerRecord
    candidates: list[CandidateRecord] = []
    structure: StructureRecord | None = None
    model_steps: int = 0
    code: CodeRecord = CodeRecord()

    @property
    def steps(self) -> int:
        """The agent's `steps` setting."""
        return self.agent["steps"]


class Summary(Record):
    """The content of summary.json. Lists have one item per seed, and unset fields are not stored.

    An environment with several reference scores adds a `NAME_normalized_scores` list for each
    further one.

    Attributes:
        algo: The run's algorithm.
        steps: The agent's `steps` setting when the run finished.
        seeds: The trained seeds.
        data: The dataset's name.
        env: The name of the evaluation environment.
        returns: The mean return of the final policy in `env`.
        normalized_scores: `returns` in percent of the environment's reference range.
        logger_return: The behavior policy's mean return in the dataset.
        logger_normalized_score: `logger_return` in percent of the reference range.
        candidates: The name, description (`about`) and estimate of every evaluated candidate.
        gamma: The discount of those estimates.
        chosen: The name of the selected candidate.
        reasons: The explanation of the selection.
        thresholds: The safety thresholds that the selection used.
        policy_checksums: `checkpoints.compute_checksum` of the final policy's state.
        settings: Every agent setting of the selected candidate.
        estimators: The names of the estimators that the selection used.
        controllers: The gains and margins of the selected candidate, if it is a linear controller.
    """

    model_config = pydantic.ConfigDict(extra="allow")

    algo: str
    steps: int
    seeds: list[int]
    data: str
    env: str = ""
    returns: list[float] = []
    normalized_scores: list[float] = []
    logger_return: float | None = None
    logger_normalized_score: float | None = None
    candidates: list[list[dict[str, Any]]] = []
    gamma: list[float] = []
    chosen: list[str] = []
    reasons: list[str] = []
    thresholds: dict[str, float] = {}
    policy_checksums: list[str] = []
    settings: list[dict[str, Any]] = []
    estimators: list[str] = []
    controllers: list[dict[str, Any] | None] = []

    def has_policy(self, seed: int, policy_checksum: str | None) -> bool:
        """Returns whether a policy is the final one of a seed, or may be if there are no checksums.

        Args:
            seed: The policy's seed.
            policy_checksum: The policy's checksum, or None if it is unknown.
        """
        if seed not in self.seeds or not self.policy_checksums:
            return seed in self.seeds
        return policy_checksum == self.policy_checksums[self.seeds.index(seed)]

    def to_dict(self) -> dict[str, Any]:
        """Returns the entries of summary.json, which `train` also returns."""
        return self.model_dump(exclude_unset=True)
