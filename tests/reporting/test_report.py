import csv
import json
import re

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import envs, errors
from rem_tsrl.reporting import comparison, results, statistics
from rem_tsrl.storage import sweep_plan
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

SCORES = [np.array([0.0, 1, 2, 9]), np.array([3.0, 3, 4, 6]), np.array([10.0, 20, 30, 40])]


def test_aggregates_match_manual_calculations():
    assert statistics.compute_mean(SCORES) == pytest.approx((3 + 4 + 25) / 3)
    assert statistics.compute_median(SCORES) == 4
    assert statistics.compute_interquartile_mean(SCORES) == pytest.approx(
        (3 + 3 + 4 + 6 + 9 + 10) / 6
    )
    assert statistics.compute_performance_profile(
        SCORES, np.array([3, 35])
    ).tolist() == pytest.approx([7 / 12, 1 / 12])
    baseline = [np.array([1.0]), np.array([3.0]), np.array([0.0])]
    assert statistics.compute_improvement_probability(SCORES, baseline) == pytest.approx(
        (2.5 / 4 + 3 / 4 + 1) / 3
    )


def test_the_bootstrap_resamples_runs_within_tasks_and_never_tasks():
    assert statistics.bootstrap_estimate(
        statistics.compute_mean, [np.zeros(3), np.full(3, 10.0)]
    ) == (5, 5, 5)
    runs = np.random.default_rng(0).normal(size=400)
    _, low, high = statistics.bootstrap_estimate(statistics.compute_mean, [runs])
    assert high - low == pytest.approx(2 * 1.96 * runs.std() / 20, rel=0.05)
    assert np.isnan(statistics.bootstrap_estimate(statistics.compute_mean, [np.ones(1)]).low)


def test_estimates_agree_with_rliable():
    """The expected numbers are what rliable 1.2.0 gave for these scores."""
    first, second = np.random.default_rng(0).gamma(3, 15, (2, 5, 9))
    first, second = list(first.T + 5), list(second.T)
    for statistic, methods, (value, *interval), tolerance in [
        (statistics.compute_mean, [first], (48.562, 42.5, 54.8), 0.6),
        (statistics.compute_median, [first], (46.712, 39.4, 55.6), 0.6),
        (statistics.compute_interquartile_mean, [first], (43.782, 37.8, 50.6), 0.6),
        (statistics.compute_improvement_probability, [first, second], (0.5556, 0.42, 0.66), 0.03),
        (
            lambda scores: statistics.compute_performance_profile(scores, np.array([60]))[..., 0],
            [first],
            (0.267, 0.16, 0.38),
            0.03,
        ),
    ]:
        actual = statistics.bootstrap_estimate(statistic, *methods)
        assert actual.value == pytest.approx(value, abs=1e-3)
        assert actual[1:] == pytest.approx(interval, abs=tolerance)


def write_run(path, returns, algo="rem", data="data/a.npz", options=None, **settings):
    workdir, seeds = Workdir(path), list(range(len(returns)))
    source = {"name": data, "fingerprint": data, "options": options or {}}
    workdir.write_run_config(
        helpers.create_run_config(algo, source, agent=settings, explicit_settings=tuple(settings))
    )
    summary = {"algo": algo, "data": data, "steps": 5, "seeds": seeds, "returns": returns}
    workdir.write_json("summary.json", summary)
    workdir.write_metrics(
        [{"step": 5, "update": 5, "seed": s, "return": r} for s, r in enumerate(returns)]
    )


def test_only_runs_with_equal_settings_are_pooled(tmp_path):
    write_run(tmp_path / "runs/1", [10, 20], beta=1.0)
    write_run(tmp_path / "runs/2", [30], beta=1.0)
    write_run(tmp_path / "runs/3", [1, 1], beta=0.0)
    text = rem_tsrl.report(tmp_path / "runs", tmp_path / "runs/1", out=tmp_path / "report.html")
    assert "| task | rem beta=1.0 | rem beta=0.0 |" in text
    assert "| a.npz | 20.0 [10.0, 30.0] n=3 | 1.0 [1.0, 1.0] n=2 |" in text
    assert "| rem beta=1.0 | – | 1.00 [1.00, 1.00] |" in text


def test_incomplete_tasks_are_excluded_from_aggregates_and_names_are_escaped(tmp_path):
    name = "=1+1|<script>$\\x$"
    trials = {
        f"{i}{task}": {"algo": "rem", "data": task, "method": method}
        for i, method in enumerate([name, "b"])
        for task in "xyz"
    }
    (tmp_path / sweep_plan.PLAN).write_text(json.dumps(trials))
    for trial, returns in {"0x": [1, 1], "1x": [2, 2], "0y": [900, 900], "0z": [900, 900]}.items():
        write_run(tmp_path / trial, returns, data=trial[1])
    (tmp_path / "1y").mkdir()
    (tmp_path / "1y" / sweep_plan.FAILURE).write_text("Traceback\nOut of memory")
    text = rem_tsrl.report(tmp_path, out=tmp_path / "report.html")
    assert "| b | y | failed | Out of memory | 1y |\n| b | z | missing |" in text
    assert "Left out, as some method lacks runs there: y, z." in text
    assert "| =1+1\\|\\<script\\>\\$\\\\x\\$ | 1.0 [1.0, 1.0] |" in text
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert page.count('src="') == page.count('src="data:') == 2
    assert (
        next(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))["method"]
        == f"'{name}"
    )


def write_sweep(root, trials):
    """Writes a finished sweep in which trial i has the returns i and i + 1."""
    root.mkdir()
    plan = {str(i): {"algo": "rem", "data": "a.npz"} | trial for i, trial in enumerate(trials)}
    (root / sweep_plan.PLAN).write_text(json.dumps(plan))
    for index, trial in enumerate(plan.values()):
        settings = {name: trial[name] for name in ("algo", "data", "beta") if name in trial}
        write_run(root / str(index), [index, index + 1], **settings)


@pytest.mark.parametrize(
    ("setting", "values"),
    [("beta", [0, 1]), ("algo", ["dqn", "rem"]), ("data_fraction", [0.1, 1]), ("env", "AB")],
)
@pytest.mark.parametrize("sources", ["aa", "ab"])
def test_labels_never_pool_different_settings(tmp_path, setting, values, sources):
    labels = {"method": "REM", "task": "Pong"}
    trials = [labels | {setting: x, "data": data} for x, data in zip(values, sources, strict=True)]
    write_sweep(tmp_path / "sweep", trials)
    text = rem_tsrl.report(tmp_path / "sweep", out=tmp_path / "report.html")
    assert re.findall(r"\] n=(\d)", text) == ["2", "2"]
    assert all(f"{setting}={value}" in text for value in values)


def test_labels_pool_replicates_and_allow_tuning_for_each_task(tmp_path):
    replicates = [{"task": "Pong", "beta": 0, "data": data, "data_seed": data} for data in "12"]
    trials = [*replicates, {"task": "Qbert", "beta": 1, "data": "3"}]
    write_sweep(tmp_path / "sweep", [{"method": "REM"} | trial for trial in trials])
    text = rem_tsrl.report(tmp_path / "sweep", out=tmp_path / "report.html")
    assert "| task | REM | behavior policy |" in text
    assert re.search(r"Pong \|.* n=4 .*\n\| Qbert \|.* n=2 ", text)


def test_labels_never_pool_different_defaults(tmp_path):
    write_sweep(tmp_path / "sweep", [{"method": "REM"}] * 2)
    write_run(tmp_path / "sweep/1", [7], data="a.npz", beta=2)
    assert "| task | REM | REM beta=2 |" in rem_tsrl.report(
        tmp_path / "sweep", out=tmp_path / "r.html"
    )


@pytest.mark.parametrize("suffix", [".csv", ".md"])
def test_a_users_file_with_the_pages_stem_is_left_unchanged(tmp_path, suffix):
    write_run(tmp_path / "run", [1])
    (tmp_path / f"tank{suffix}").write_text("obs,action,reward")
    for _ in range(2):
        rem_tsrl.report(tmp_path / "run", out=tmp_path / "tank.html")
    assert (tmp_path / f"tank{suffix}").read_text() == "obs,action,reward"
    names = {path.name for path in tmp_path.glob("tank*")}
    assert names == {"tank.html", "tank.csv", "tank.md", f"tank.report{suffix}"}
    (tmp_path / f"tank.report{suffix}").write_text("notes")
    with pytest.raises(errors.InputError, match=f"tank.report{suffix} is not an earlier result"):
        rem_tsrl.report(tmp_path / "run", out=tmp_path / "tank.html")


@pytest.mark.parametrize("source", ["tables", "tables/*.csv"])
def test_a_report_adds_no_table_to_a_runs_data(tmp_path, source):
    write_run(tmp_path / "run", [1], data=str(tmp_path / source))
    rem_tsrl.report(tmp_path / "run", out=tmp_path / "tables/page.html")
    assert {path.name for path in (tmp_path / "tables").iterdir()} == {"page.html", "page.md"}


def test_a_damaged_sweep_plan_is_named(tmp_path):
    (tmp_path / sweep_plan.PLAN).write_text('{"trial": {}}')
    with pytest.raises(errors.InputError, match="sweep.json: an entry is missing"):
        rem_tsrl.report(tmp_path, out=tmp_path / "report.html")


def write_curves(path, curves, env="d4rl/hopper", data="hopper", **summary):
    """Writes a run whose seeds have these normalized scores after 10, 20, ... updates."""
    low, high = next(iter(envs.get_reference_returns(env).values()))
    returns = low + (high - low) * np.array(curves) / 100
    write_run(path, returns[:, -1].tolist(), data=data, beta=1.0)
    workdir = Workdir(path)
    summary |= {"env": env, "normalized_scores": [curve[-1] for curve in curves]}
    workdir.write_json("summary.json", workdir.read_json("summary.json") | summary)
    workdir.write_metrics(
        [
            {"phase": "a/", "step": 10 * i + 10, "update": i, "seed": seed, "return": value}
            for (seed, i), value in np.ndenumerate(returns)
        ]
    )


def test_curves_are_normalized_and_aggregated_over_the_updates_that_all_runs_cover(tmp_path):
    write_curves(tmp_path / "a", [[0, 10, 99], [20, 30, 99]])
    write_curves(tmp_path / "b", [[40, 50], [100, 200]], "d4rl/walker2d", "walker")
    sections = comparison.compare_scores(
        results.find_runs([tmp_path]), uses_best=False, shows_std=False
    )
    axes = {section.title: section.figure.axes for section in sections if section.figure}
    np.testing.assert_allclose(
        axes["IQM over updates"][0].lines[0].get_xydata(), [[10, 30], [20, 40]]
    )
    np.testing.assert_allclose(axes["Learning curves"][1].lines[0].get_ydata(), [70, 125])
    assert axes["Learning curves"][1].get_ylabel() == "normalised score"


def test_the_best_evaluation_is_used_only_on_request_and_is_labelled(tmp_path):
    write_curves(tmp_path / "run", [[80, 10], [20, 30]])
    options = {"out": tmp_path / "report.html", "spread": "std"}
    text = rem_tsrl.report(tmp_path / "run", **options)
    assert "| hopper | 20.0 ± 14.1 n=2 |" in text
    assert "best" not in text
    text = rem_tsrl.report(tmp_path / "run", score="best", **options)
    assert "| hopper | 55.0 ± 35.4 n=2 |" in text
    assert "## Each task (best evaluation)" in text
    assert "scores are optimistic" in text
    first, _ = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(first["best_return"]) > float(first["return"])
    with pytest.raises(errors.InputError, match="score must be last or best, not 'max'"):
        rem_tsrl.report(tmp_path / "run", score="max", **options)


def test_the_settings_that_selection_chose_are_shown(tmp_path):
    settings = [{"conservatism": 1.0}, {"conservatism": 0.1}]
    write_curves(tmp_path / "run", [[1], [2]], chosen=["a", "b"], settings=settings)
    text = rem_tsrl.report(tmp_path / "run", out=tmp_path / "report.html")
    assert re.search(r"\| rem \| all \| preset=default .*beta=1.0", text)
    assert "| 1 on hopper | candidate=b conservatism=0.1 |" in text


def test_latex_has_escaped_names_standard_deviations_and_separate_figures(tmp_path):
    write_curves(tmp_path / "run", [[0, -10], [20, -30]], data=r"[a]_50% & \input{b}^^")
    (tmp_path / "paper").mkdir()
    for _ in range(2):  # Its own figures may be replaced.
        text = rem_tsrl.report(tmp_path / "run", format="latex", out=tmp_path / "paper/my 1%.tex")
    assert text == (tmp_path / "paper/my 1%.tex").read_text()
    name = r"{[}a]\_50\% \& \textbackslash{}input\{b\}\textasciicircum{}\textasciicircum{}"
    assert rf"{name} & $-$20.0 $\pm$ 14.1 n=2 & -- \\" in text
    paths = [tmp_path / "paper" / name for name in re.findall(r"includegraphics{(.*)}", text)]
    assert [path.read_bytes()[:4] for path in paths] == [b"%PDF"] * 3
    paths[0].write_text("my own figure")
    with pytest.raises(errors.InputError, match="is not an earlier result"):
        rem_tsrl.report(tmp_path / "run", out=tmp_path / "paper/my 1%.tex")
