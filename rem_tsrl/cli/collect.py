"""Runs a policy in an environment, and records every step as RLDS. The same command resumes it.

rem-tsrl collect --env minatar/breakout --steps 1000000 --out data/breakout
rem-tsrl collect --env Pendulum-v1 --steps 10000 --out data/noisy --policy runs/pendulum --noise 0.5
"""

from typing import Any

from rem_tsrl import specs
from rem_tsrl.cli import command, flags, output
from rem_tsrl.collection.collect import collect, get_dqn_fields
from rem_tsrl.collection.records import CollectOptions

_OUT = flags.define_flag("The output directory, which must be new.")
_FLAGS = command.Group("Flags", CollectOptions.get_fields() | {"out": _OUT, "json": flags.JSON})


def _run_collect(json: bool = False, **keywords: Any) -> None:
    output.print_result(collect(**keywords), as_json=json)


def _build_groups(arguments: list[str]) -> list[command.Group]:
    """Adds the DQN's settings, which are slow to import, only if another flag is given."""
    names = {text.lstrip("-").partition("=")[0] for text in arguments if text.startswith("-")}
    if names <= {*_FLAGS.fields, "noprogress"}:
        return [_FLAGS]
    from rem_tsrl.agents import presets

    defaults = presets.get_online_dqn_preset(specs.Task())
    fields = {
        name: flags.replace_default(field, defaults.get(name, field.default))
        for name, field in get_dqn_fields().items()
    }
    return [_FLAGS, command.Group("The online DQN, with its defaults for vectors", fields)]


COMMAND = command.Command(__doc__, _run_collect, _build_groups, required=("env", "steps", "out"))
