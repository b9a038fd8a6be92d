"""Builds the tables that aggregate runs. A builder takes its result files, and returns a table."""

from collections.abc import Callable, Iterable

import pandas as pd

from experiments import plants
from rem_tsrl.reporting import statistics

_PLANT_DESCRIPTIONS = {
    "tank_idle": "15 irrelevant sensors",
    "tank_late": "dead time of 5 steps",
    "tank_quiet": "10% of the action noise",
    "tank_all": "all three",
    "tank_noiseless": r"no action noise\*",
    "thermostat": "proportional control",
    "pi_loop": "dead time, no action noise",
    "mild_days": r"a house whose return follows the weather\*",
    "cartpole": "2% random actions",
    "acrobot": "2% random actions",
    "mountain_car": "2% random actions",
    "industrial_100": "Industrial Benchmark, target 100",
    "industrial_25": "target 25",
    "industrial_40": "target 40",
    "industrial_10": r"target 10, twice the noise\*",
    "industrial_33": r"target 33, half the noise\*",
    "dmsd": "NeoRL-2",
    "pipeline": "NeoRL-2",
}
_METHOD_LABELS = {
    "bc, best episodes": "`bc --favour_best 25`",
    "bc, plain": "`bc --preset paper`",
    "plain": "`rem --conservatism 0 --n_step 1`",
    "bfloat16": "`rem --bfloat16`",
    "rem, default": "`rem` with its defaults, 50,000 updates",
    "narrow_bc": "`bc --conv_width 0.5 --actor_hidden 256`",
    "auto with more columns": "`auto`, 20 redundant columns",
}


def build_buildings_savings(savings: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Returns each building's saving, beside its current controller's cost."""
    savings = savings.set_index("building")
    costs = runs.groupby("building")["current_dollars_per_day"].first().loc[savings.index]
    columns = {
        "current cost ($/day)": costs.map("{:.1f}".format),
        "saving in the simulator ($/day)": savings["saving"],
        "relative saving": (savings["saving"] / costs).map("{:.0%}".format),
        "inside the predicted interval": savings["interval_contains_saving"],
    }
    return pd.DataFrame(columns).reset_index()


def build_buildings_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns one column for each building."""
    columns = {}
    for building in ("Chicago", "Berlin", "Sydney"):
        rows, restricted = (
            runs[(runs["building"] == building) & (runs["case"] == case)]
            for case in ("whole", "five_sensors")
        )
        cost = rows["current_dollars_per_day"].iloc[0]
        savings = cost - rows["policy_dollars_per_day"]
        cells = {
            "saving in the simulator ($/day)": _format_values(savings),
            "predicted saving": _format_values(rows["value"]),
            "half-width of its interval": _format_values((rows["high"] - rows["low"]) / 2),
            "outcome is `better`, and the interval contains the saving": _format_count(
                (rows["outcome"] == "better") & savings.between(rows["low"], rows["high"])
            ),
        }
        for label, metric, format_spec in [
            ("office hours above 25 °C", "overheated_fraction", ".2%"),
            ("largest valve step", "max_valve_step", ".1f"),
            ("largest fan step", "max_fan_step", ".0f"),
        ]:
            maxima = rows[[f"current_{metric}", f"policy_{metric}"]].max()
            cells[f"{label}: current, worst seed"] = _format_values(maxima, format_spec)
        columns[building] = cells | {
            "cost is unchanged with all unused sensors missing": _format_count(
                rows["dollars_without_unused_sensors"] == rows["policy_dollars_per_day"]
            ),
            "largest difference of ONNX from `policy.step`": f"{rows['onnx_difference'].max():.4f}",
            "one ONNX step (ms)": f"{rows['onnx_ms'].max():.2f}",
            "from the export to the report and ONNX file (s)": _format_values(
                rows["seconds"], ".0f"
            ),
            "five sensors: change in cost": _format_values(
                restricted["policy_dollars_per_day"] / cost - 1, "+.0%"
            ),
        }
    return pd.DataFrame(columns).reset_index(names="")


def build_plants(returns: pd.DataFrame) -> pd.DataFrame:
    """Returns the result and the selected candidate of each seed of `auto`."""
    rows = []
    for name, description in _PLANT_DESCRIPTIONS.items():
        runs = returns[(returns["plant"] == name) & (returns["method"] == "auto")]
        behavior_return = runs["behavior_return"].iloc[0]
        rows.append(
            {
                "dataset": f"`{name}`",
                "description": description,
                "behavior": plants.PLANTS[name].format_return(behavior_return, behavior_return),
                "`auto`": _format_plant_returns(runs),
                "selected": _format_names(runs["chosen"]),
            }
        )
    return pd.DataFrame(rows)


def build_named_algorithms(returns: pd.DataFrame) -> pd.DataFrame:
    """Returns the result of each seed of the methods other than default `auto`."""
    rows = {}
    for name in _PLANT_DESCRIPTIONS:
        runs = returns[(returns["plant"] == name) & (returns["method"] != "auto")]
        if len(runs):
            rows[f"`{name}`"] = {
                _format_method(method): _format_plant_returns(group)
                for method, group in runs.groupby("method")
            }
    methods = ["bc", "td3_bc", "iql", "tsrl", "rem", "auto with more columns"]
    return pd.DataFrame(rows).T[list(map(_format_method, methods))].reset_index(names="dataset")


def build_backtests(backtests: pd.DataFrame) -> pd.DataFrame:
    """Returns how often each expectation of a backtest holds, and the plants where it fails."""
    gain, baseline, outcome = (backtests[key] for key in ("gain", "behavior_return", "outcome"))
    contains_gain = ~(gain < backtests["low"]) & (gain <= backtests["high"])
    expectations = [
        (
            "worse than the behavior policy",
            gain < 0,
            "outcome is not `better`",
            outcome != "better",
        ),
        (
            "twice its cost, or half its return",
            gain <= baseline.where(baseline < 0, -baseline / 2),
            "outcome is `worse` or `leaves_log`",
            outcome.isin(["worse", "leaves_log"]),
        ),
        ("20% better", gain >= baseline.abs() / 5, "outcome is `better`", outcome == "better"),
        ("all", gain.notna(), "interval contains the true gain", contains_gain),
        ("with a lower bound", backtests["low"].notna(), "the same", contains_gain),
    ]
    rows = []
    for policies, applies, expectation, holds in expectations:
        failures = backtests[applies & ~holds].groupby("plant").size()
        failure_list = ", ".join(f"`{plant}` {count}" for plant, count in failures.items())
        rows.append([policies, expectation, _format_count(holds[applies]), failure_list])
    return pd.DataFrame(rows, columns=["policies", "expectation", "holds for", "failures"])


def build_calibration(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Returns how often the verdicts and the intervals are right on each task, and on all."""

    def summarize_verdicts(rows: pd.DataFrame) -> dict[str, str]:
        is_better, gain = rows["outcome"] == "better", rows["gain"]
        contains_gain = (rows["low"] <= gain) & (gain <= rows["high"])
        return {
            "worse, but called `better`": _format_count(is_better[rows["gap_closed"] < 0]),
            "half of the gap closed, and called `better`": _format_count(
                is_better[rows["gap_closed"] >= 0.5]
            ),
            "a bounded interval holds the truth": _format_count(contains_gain[rows["low"].notna()]),
        }

    groups = [(f"`{task}`", rows) for task, rows in verdicts.groupby("task", sort=False)]
    groups.append(("**all**", verdicts))
    return pd.DataFrame([{"task": task} | summarize_verdicts(rows) for task, rows in groups])


def build_d4rl_10k(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns the mean score by subset and method, and the mean over subsets."""
    methods = ["auto", "bc, best episodes", "bc", "bc, plain"]
    table = _pivot_scores(runs, "normalized_score", _format_mean).T[methods]
    table.loc["**mean**"] = [_format_interval(runs[runs["method"] == name]) for name in methods]
    return table.rename(columns=_format_method).reset_index(names="subset")


def build_ablation(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns each method's mean score over subsets."""
    rows = []
    for method, group in runs.groupby("method", sort=False):
        algo, alpha, beta = (part.split()[-1] for part in method.split(", "))
        rows.append([f"`{algo}`", alpha, beta, _format_interval(group)])
    return pd.DataFrame(rows, columns=["algorithm", "α", "β", "score"])


def build_paper_preset(runs: pd.DataFrame, additional: pd.DataFrame) -> pd.DataFrame:
    """Returns the last checkpoint's score, beside the dataset's and the late evaluations'."""
    runs = runs.assign(method="**last checkpoint**", score=runs["normalized_score"])
    scores = pd.concat([_select_scores(additional, "paper_preset"), runs])
    return _pivot_scores(scores, "score", _format_values).reset_index(names="")


def build_robots(auto: pd.DataFrame, peer: pd.DataFrame, additional: pd.DataFrame) -> pd.DataFrame:
    """Returns the scores of `auto` and its baselines, its selections and its wall time."""
    auto, peer = (runs.rename(columns={"robot": "task"}) for runs in (auto, peer))
    selected = auto[auto["chosen"] == 1]
    clones = auto[auto["candidate"] == "large_clone"]
    scores = pd.concat(
        [
            _select_scores(additional, "robots"),
            clones.assign(method="`large_clone`"),
            peer.groupby("task").tail(1).assign(method="d3rlpy's TD3+BC"),
            selected.assign(method="**`auto`**"),
        ]
    )
    table = _pivot_scores(scores, "score", _format_values)
    task_means = scores[scores["task"] != "ant"].groupby(["method", "task"])["score"].mean()
    table.insert(3, "mean", task_means.groupby("method").agg(_format_mean))
    table.loc["selected"] = selected.groupby("task")["candidate"].agg(_format_names)
    minutes = auto.groupby(["task", "seed"])["seconds"].max() / 60
    table.loc["minutes"] = minutes.groupby("task").agg(_format_values, ".0f")
    minutes = clones.set_index("task")["seconds"] / 60
    table.loc["minutes to the first policy"] = minutes.groupby("task").agg(_format_values, ".0f")
    behavior_scores = _select_scores(additional, "robots").set_index("task")["score"]
    accepted = auto[auto["outcome"] == "better"].set_index("task")["score"]
    is_improvement = accepted > behavior_scores.loc[accepted.index]
    table.loc["`better` candidates that are better"] = is_improvement.groupby("task").agg(
        _format_count
    )
    return table.reset_index(names="")


def build_robots_penalty(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns each seed's score by ensemble size and β."""
    runs = runs.assign(method=runs["ensemble_size"], task=runs["beta"].map("β = {:g}".format))
    return _pivot_scores(runs, "score", _format_values).reset_index(names="K")


def build_minatar(*frames: pd.DataFrame, table: str = "minatar") -> pd.DataFrame:
    """Returns the mean return by method and game. The last frame has the additional scores."""
    runs = pd.concat(frames[:-1]).rename(columns={"return": "score"})
    runs["method"] = runs["method"].map(_format_method)
    scores = pd.concat([_select_scores(frames[-1], table), runs])
    return _pivot_scores(scores, "score", _format_mean).reset_index(names="")


def build_pixels(runs: pd.DataFrame, additional: pd.DataFrame) -> pd.DataFrame:
    """Returns the return by method and game."""
    return build_minatar(runs, additional, table="pixels")


def build_minatar_plain(*frames: pd.DataFrame) -> pd.DataFrame:
    """Returns each seed's return by method and game. The last frame has the additional scores."""
    runs = pd.concat(frames[:-1]).rename(columns={"return": "score"})
    runs = pd.concat([runs, _select_scores(frames[-1], "minatar_plain_fractions")])
    runs = runs.reset_index(drop=True)
    runs[["task", "fraction"]] = runs["task"].str.split(", ", expand=True)
    labels = runs["method"].map(_format_method) + (" on " + runs["fraction"]).fillna("")
    runs["method"] = labels.where(runs["method"] == "rem, default", "plain " + labels)
    scores = pd.concat([_select_scores(frames[-1], "minatar_plain"), runs])
    return _pivot_scores(scores, "score", _format_values).reset_index(names="")


def build_minatar_penalty(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns the mean return by ensemble type, β and subset."""
    table = _pivot_scores(runs, "return", _format_mean).sort_index()
    return table.rename(lambda method: method.replace("beta", "β =")).reset_index(names="members")


def _select_scores(additional: pd.DataFrame, table: str) -> pd.DataFrame:
    """Returns one row for each value that additional_scores.csv lists for `table`."""
    rows = additional[additional["table"] == table]
    return rows.assign(score=rows["scores"].str.split()).explode("score").astype({"score": float})


def _pivot_scores(
    runs: pd.DataFrame, column: str, format_cell: Callable[[pd.Series], str]
) -> pd.DataFrame:
    """Returns `format_cell` of `column` by method and task, in their order of appearance."""
    table = runs.groupby(["method", "task"])[column].agg(format_cell).unstack()
    return table.loc[runs["method"].unique(), runs["task"].unique()]


def _format_plant_returns(runs: pd.DataFrame) -> str:
    plant = plants.PLANTS[runs["plant"].iloc[0]]
    return ", ".join(map(plant.format_return, runs["return"], runs["behavior_return"]))


def _format_interval(runs: pd.DataFrame) -> str:
    scores = [group.to_numpy() for _, group in runs.groupby("task", sort=False)["normalized_score"]]
    return "{:.1f} ({:.1f} to {:.1f})".format(
        *statistics.bootstrap_estimate(statistics.compute_mean, scores)
    )


def build_closed_loops(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns each seed's cost as a ratio to the installed controller's, and the gap it closes."""
    rows = []
    for plant, group in runs.groupby("plant", sort=False):
        costs, installed, reference = (group[f"{x}cost"] for x in ("", "behavior_", "reference_"))
        is_retuned = (group["chosen"] != "clone").any()
        fractions = (installed - costs) / (installed - reference)
        rows.append(
            {
                "plant": f"`{plant}`",
                "cost ratio": _format_values(costs / installed, ".3f"),
                "the reference's": f"{(reference / installed).mean():.2f}" if is_retuned else "",
                "gap closed": _format_values(fractions, ".0%") if is_retuned else "",
                "selected": _format_names(group["chosen"]),
                "outcome": _format_names(group["outcome"]),
            }
        )
    return pd.DataFrame(rows)


def build_monitoring_alarms(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns how often the monitor raises an alarm without a fault, and misses a harmful one."""

    def format_misses(row: pd.Series, fault: str) -> str:
        missed, harmful = row[f"{fault}_missed"], row[f"{fault}_harmful"]
        return "" if pd.isna(harmful) else f"{missed:.0f} of {harmful:.0f}"

    return pd.DataFrame(
        {
            "plant": f"`{row['plant']}`",
            "alarms without a fault": f"{row['alarms_without_fault']} of {row['episodes']}",
            "latest step of one": f"{row['latest_alarm_step']:.0f}"
            * bool(row["alarms_without_fault"]),
            "stuck sensors missed": format_misses(row, "stuck"),
            "doubled gains missed": format_misses(row, "gain"),
        }
        for _, row in runs.iterrows()
    )


def _format_values(values: Iterable[float], format_spec: str = ".1f") -> str:
    return ", ".join(format(value, format_spec) for value in values)


def _format_mean(values: pd.Series) -> str:
    return f"{values.mean():.1f}"


def _format_count(mask: pd.Series) -> str:
    return f"{mask.sum()} of {len(mask)}"


def _format_names(names: pd.Series) -> str:
    """Returns the name of each seed's candidate, or one name if all seeds agree."""
    return ", ".join(f"`{name}`" for name in (names if names.nunique() > 1 else names.unique()))


def _format_method(method: str) -> str:
    return _METHOD_LABELS.get(method, f"`{method}`")


def build_tasks(runs: pd.DataFrame) -> pd.DataFrame:
    """Shows each task's mean returns, and how much of the gap to the reference `auto` closes."""
    rows = []
    for task, group in runs.groupby("task", sort=False):
        behavior, reference = group[["behavior_return", "reference_return"]].iloc[0]
        auto, clone = (group[group["method"] == method] for method in ("auto", "bc"))
        fractions = (auto["return"] - behavior) / (reference - behavior)
        rows.append(
            {
                "task": f"`{task}`",
                "behavior policy": f"{behavior:.3g}",
                "reference": f"{reference:.3g}",
                "`bc`": f"{clone['return'].mean():.3g}" if len(clone) else "",
                "`auto`": f"{auto['return'].mean():.3g}",
                "gap closed": f"{fractions.mean():.0%}",
                "worst seed": f"{fractions.min():.0%}",
                "seeds called `better`": f"{(auto['outcome'] == 'better').sum()} of {len(auto)}",
                "CPU seconds": f"{auto['cpu_seconds'].mean():.0f}",
            }
        )
    return pd.DataFrame(rows)
