"""Evaluates a run's last checkpoint in an environment, or any controller off-policy on a dataset.

rem-tsrl evaluate --workdir runs/hopper --env d4rl/hopper
rem-tsrl evaluate --workdir runs/tank --data tank.csv
rem-tsrl evaluate --policy my_module:controller --data tank.csv

A run's dataset is read with the options that training used. --helpfull explains them.
"""

from typing import Any

from rem_tsrl.cli import command, flags, output
from rem_tsrl.data.options import DataOptions
from rem_tsrl.reporting import formatting
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.workflows.evaluate import PLANT_SETTINGS, EvaluateOptions, evaluate

_STARTS = {"episode_start": "an episode's start", "logged_state": "a dataset state"}


def _run_evaluate(json: bool = False, **keywords: Any) -> None:
    result = evaluate(**keywords)
    if json or "by_seed" not in result:
        output.print_result(result, as_json=json)
        return
    start = _STARTS[result["returns_from"]]
    print(f"Return from {start}, discounted by {result['gamma']}, with 95% intervals.")
    print(*formatting.describe_dataset(result), sep="\n")
    for name, report in result.get("estimators", {}).items():
        status = "valid" if report["is_valid"] else "not valid"
        print(f"Estimator {name}: {status}. {report['reason']}".rstrip())
    for estimate in result["by_seed"]:
        subject = "The controller" if estimate["seed"] is None else f"Seed {estimate['seed']}"
        print(f"\n{subject}, by {estimate['method']}")
        print(f"  policy           {output.format_interval(estimate)}")
        print(f"  behavior policy  {output.format_interval(estimate['logger'])}")
        print(f"  difference       {output.format_interval(estimate['difference'])}")
        for name, entry in estimate["by_estimator"].items():
            if entry["objection"]:
                print(f"    {name:21}does not count, as {entry['objection']}")
            elif len(estimate["by_estimator"]) > 1:
                print(f"    {name:21}{output.format_interval(entry)}  {entry['outcome']}")
        if (fraction := estimate["outside_data"]) is not None:
            print(f"  {fraction:.1%} of its actions are out of distribution; 5% of the data's are.")
        print(*formatting.describe_estimate(estimate), estimate["verdict"], sep="\n")


_FLAGS = {
    "workdir": flags.WORKDIR,
    "env": flags.define_flag("The environment. Without this or --data, the run's is used."),
    "data": flags.DATA,
    "policy": flags.define_flag(
        "FILE.onnx or module:name: a controller to evaluate on --data, instead of --workdir."
    ),
    "algo": flags.CUSTOM_ALGO,
    "json": flags.JSON,
}
_GROUPS = [
    command.Group("Flags", _FLAGS | EvaluateOptions.get_fields()),
    command.Group("The plant", {name: RunOptions.get_fields()[name] for name in PLANT_SETTINGS}),
    command.Group("Reading", DataOptions.get_fields(), is_brief=True),
]
COMMAND = command.Command(__doc__, _run_evaluate, _GROUPS)
