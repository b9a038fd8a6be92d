"""Trains a policy on a dataset. The same command on the same work directory resumes the run.

  rem-tsrl train --flagfile plant.flags --workdir runs/plant --report plant.html --onnx plant.onnx
  rem-tsrl train --algo tsrl --data d4rl-10k/hopper-medium-v2 --workdir runs/hopper --seeds 0,1,2
  rem-tsrl train --algo rem --data atari/Pong/1 --workdir runs/pong --preset paper

Defaults are in brackets. An agent's are the preset's for vector observations and, if it supports
them, continuous actions. Images have other defaults, and config.json records what a run used.
`--algo NAME --help` explains that agent's settings, and --helpfull explains every flag.
"""

import collections
import re
import textwrap
from typing import Any

from rem_tsrl import agents, errors, specs
from rem_tsrl.agents import presets
from rem_tsrl.cli import command, flags, output
from rem_tsrl.cli.command import Group
from rem_tsrl.cli.hosts import join_hosts
from rem_tsrl.data.options import DataOptions
from rem_tsrl.model_based import controller_report
from rem_tsrl.reporting import formatting
from rem_tsrl.selection.candidates import AUTO, Auto
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import ESTIMATE, Workdir
from rem_tsrl.workflows.train import train

_FLAGS = {
    "algo": flags.define_flag(
        "By default auto, which trains several candidates and selects one by off-policy "
        f"evaluation. Or one of {', '.join(agents.AGENTS)}; or a custom one, as module:Class."
    ),
    "data": flags.DATA,
    "workdir": flags.WORKDIR,
    "report": flags.define_flag("An .html file for the evidence page, written after training."),
    "onnx": flags.define_flag("An .onnx file for the first seed's policy, written after training."),
    "allow_unverified": flags.ALLOW_UNVERIFIED,
    "callback": flags.define_flag("module:function, which is called with each row of metrics."),
    "json": flags.JSON,
}
_HOST_COUNT = flags.define_flag("With an address, the number of processes.", int)
_HOST_INDEX = flags.define_flag("With an address, the index of this process, from 0.", int)
_HOST_FLAGS = {
    "coordinator": flags.define_flag("`auto` on a TPU pod or Slurm, else host 0's ADDRESS:PORT."),
    "hosts": flags.replace_default(_HOST_COUNT, ""),
    "host": flags.replace_default(_HOST_INDEX, ""),
}


def _run_train(
    json: bool = False, coordinator: str = "", hosts: int = 0, host: int = -1, **keywords: Any
) -> None:
    if coordinator:
        join_hosts(coordinator, hosts, host)
    workdir = Workdir(keywords["workdir"])
    try:
        _print_summary(train(**keywords), workdir, as_json=json)
    except errors.UnverifiedPolicyError:  # The run finished, and only its export was refused.
        if summary := workdir.read_run_summary():
            _print_summary(summary.to_dict(), workdir, as_json=json)
        raise


def _print_summary(summary: dict[str, Any], workdir: Workdir, *, as_json: bool) -> None:
    if as_json:
        output.print_result(summary, as_json=True)
        return
    details: tuple[str, ...] = "candidates", "gamma", "reasons", "thresholds", "policy_checksums"
    details += "settings", "estimators", "controllers"
    output.print_result({key: value for key, value in summary.items() if key not in details})
    if "chosen" not in summary:
        return
    result = workdir.read_current_result(ESTIMATE)
    for index, seed in enumerate(summary["seeds"]):
        print(f"\nSeed {seed}. {textwrap.fill(summary['reasons'][index], 92)}")
        if summary.get("controllers") and (controller := summary["controllers"][index]):
            for line in controller_report.format_controller(controller):
                print(textwrap.fill(line, 100))
        evaluated = [entry for entry in summary["candidates"][index] if "outcome" in entry]
        # Selection uses its own discount, so its gains are not shown beside the final estimate.
        if shows_gains := evaluated and not result and "gamma" in summary:
            print(f"Gains over the behavior policy, discounted by {summary['gamma'][index]:.4g}:")
        for candidate in evaluated:
            gain = output.format_interval(candidate) if shows_gains else ""
            print(f"  {candidate['name']:15}{candidate['outcome']:12}{gain}".rstrip())
    if result:
        print(f"\nOff-policy evaluation on {result['data']}, with newly fitted models:")
        for estimate in result["by_seed"]:
            is_valid = formatting.is_validated(result, estimate)
            paragraphs = formatting.describe_estimate(estimate, is_valid=is_valid)
            text = " ".join([estimate["verdict"], *paragraphs])
            print(textwrap.fill(f"Seed {estimate['seed']}. {text}", 100))


def _get_agent_fields(agent_class: type[agents.Agent], preset: str) -> dict[str, command.Field]:
    """Returns the settings, with the preset's defaults for vector observations."""
    is_continuous = "continuous" in agent_class.action_types
    actions = (specs.Part("", "continuous"),) if is_continuous else specs.create_discrete_action(2)
    task = specs.Task((specs.Part("", "vector"),), actions)
    defaults = dict(presets.get_preset(agent_class, preset, task, 0))
    if preset == "default" and agent_class.regularization:
        defaults[agent_class.regularization.setting] = "by policy selection"
    return {
        name: flags.replace_default(field, defaults.get(name, field.default))
        for name, field in agent_class.get_fields().items()
    }


def _build_agent_groups(preset: str) -> list[Group]:
    """Lists each setting once, under the agents that have it, with each agent's default."""
    declarations: dict[str, dict[str, command.Field]] = collections.defaultdict(dict)
    for algo, agent_class in agents.AGENTS.items():
        for name, field in _get_agent_fields(agent_class, preset).items():
            declarations[name][algo] = field
    groups: dict[str, dict[str, command.Field]] = collections.defaultdict(dict)
    for name, by_algo in declarations.items():
        defaults = collections.defaultdict(list)
        for algo, field in by_algo.items():
            defaults[command.format_default(field.default)].append(algo)
        text = "; ".join(f"{value} for {', '.join(algos)}" for value, algos in defaults.items())
        title = "Every named agent" if len(by_algo) == len(agents.AGENTS) else ", ".join(by_algo)
        groups[title][name] = flags.replace_default(field, text) if len(defaults) > 1 else field
    return [Group(title, fields, is_brief=True) for title, fields in groups.items()]


def _build_groups(arguments: list[str]) -> list[Group]:
    """Returns all flags. The settings that are specific to the given algorithm come first."""
    flag_values = dict(re.findall(r"(?:^|\0)--?(algo|preset)[=\0]([\w.:]+)", "\0".join(arguments)))
    algo, preset = flag_values.get("algo", AUTO), flag_values.get("preset", "default")
    groups = [Group("Flags", _FLAGS), Group("Reading", DataOptions.get_fields())]
    groups.append(Group("The run", RunOptions.get_fields()))
    if algo in agents.AGENTS or ":" in algo:
        agent_class = agents.find_agent_class(algo)
        fields = _get_agent_fields(agent_class, preset)
        specific = {name: fields.pop(name) for name in agent_class.get_algorithm_fields()}
        groups[:0] = Group(f"Settings of {algo}", specific), Group("Its other settings", fields)
    else:  # `train` refuses an unknown name.
        groups.append(Group(f"Settings of {AUTO}", Auto.get_fields()))
    return [
        *groups,
        Group("Several hosts", _HOST_FLAGS, is_brief=True),
        *_build_agent_groups(preset),
    ]


COMMAND = command.Command(__doc__, _run_train, _build_groups, required=("data", "workdir"))
