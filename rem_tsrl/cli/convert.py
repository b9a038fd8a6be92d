"""Writes any dataset, or a subset of it, as an RLDS dataset that TFDS can open.

rem-tsrl convert --data atari/Pong/1 --data_fraction 0.01 --out pong_1_percent
"""

from rem_tsrl.cli import command, flags
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.writer import convert

_FLAGS = {"data": flags.DATA, "out": flags.define_flag("The output directory, new or empty.")}
_GROUPS = [command.Group("Flags", _FLAGS), command.Group("Reading", DataOptions.get_fields())]
COMMAND = command.Command(
    __doc__, lambda **keywords: print(convert(**keywords)), _GROUPS, required=("data", "out")
)
