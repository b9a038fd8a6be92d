"""The settings of a run that belong to no agent."""

import dataclasses
import math

from rem_tsrl import errors, specs
from rem_tsrl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    """The settings of `train` that apply to every algorithm. Each field has its own help text."""

    env: str = setting("", "The evaluation environment, if not the dataset's. `none` disables it.")
    preset: str = setting("default", "The agent's initial settings.", choices=("default", "paper"))
    seeds: tuple[int, ...] = setting((0,), "Seeds to train in parallel.", high=2**31 - 1)
    history: str = setting(
        "",
        "Observations that the policy receives, with the actions between them, or `auto` to detect "
        "the number. The default is `auto` for auto, and otherwise 1 or the dataset's frame stack.",
    )
    model_steps: int = setting(0, "Updates of the dynamics models. 0 scales with the dataset.")
    dynamics_models: tuple[str, ...] = setting(
        ("residual_ensemble", "deep_ensemble"),
        "Dynamics models to try in order, by name or as module:Class. The first that is validated "
        "on held-out data evaluates the candidates.",
    )
    data_memory_gb: float = setting(3.0, "Gigabytes of data on each device. More is streamed.")
    samples_per_frame: float = setting(8.0, "Samples drawn per streamed step.", low=1e-3)
    action_low: tuple[float, ...] = setting(
        (), "Lower bounds of the actions. The default is the dataset's minimum.", low=-math.inf
    )
    action_high: tuple[float, ...] = setting(
        (), "Upper bounds of the actions. The default is the dataset's maximum.", low=-math.inf
    )
    action_rate: tuple[str, ...] = setting(
        (),
        "COLUMN=STEP,...: an action's maximum change in one step. For a policy with a history, "
        "the default is the largest change in the dataset.",
    )
    min_on_time: tuple[str, ...] = setting(
        (),
        "COLUMN=TIME,...: how long an action stays on once it is on, in steps or as a duration "
        "such as 30m.",
    )
    min_off_time: tuple[str, ...] = setting(
        (),
        "COLUMN=TIME,...: how long an action stays off once it is off. A continuous one is off at "
        "its lower bound.",
    )
    exogenous: tuple[str, ...] = setting((), "Observed columns that the actions cannot affect.")
    endogenous: tuple[str, ...] = setting((), "Observed columns known to depend on the actions.")
    setpoints: tuple[str, ...] = setting(
        (),
        "SETPOINT=MEASUREMENT,...: all the observed set points, each with the column that tracks "
        "it, or `none`. By default they are detected.",
    )
    randomized: tuple[str, ...] = setting(
        (),
        "COLUMN,... or `all`: the action columns of a table whose unexplained variation was random "
        "or a test signal, and no answer to something that the table omits.",
    )
    num_actions: int = setting(
        0, "Number of discrete actions, if the dataset lacks the last ones.", high=specs.MAX_LABELS
    )
    tdm_from: str = setting("", "A TSRL run on the same data, whose dynamics model is reused.")
    init_from: str = setting("", "An earlier run of this algorithm, to initialize the networks.")
    checkpoint_every: int = setting(0, "Updates between checkpoints. 0 saves once a minute.")
    keep_checkpoints: bool = setting(False, "Keep every checkpoint, and not only the latest.")
    log_every: int = setting(1000, "Updates that each row of metrics averages.", low=1)
    eval_every: int = setting(0, "Updates between evaluations. 0 makes up to five in a run.")
    eval_episodes: int = setting(10, "Episodes in each evaluation.", low=1)
    eval_steps: int = setting(0, "Run further rounds of episodes until this many steps are done.")
    progress: bool = setting(True, "Show a progress bar.")

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid_length = self.history.isdecimal() and 0 < int(self.history) <= specs.MAX_HISTORY
        if not (is_valid_length or self.history in ("", "auto")):
            raise errors.InputError(
                f"history must be from 1 to {specs.MAX_HISTORY}, or auto, not {self.history!r}."
            )
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise errors.InputError(f"seeds must be one or more different numbers: {self.seeds}.")
