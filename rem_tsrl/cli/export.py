"""Writes a policy, including its normalization, as one ONNX file that needs only onnxruntime.

rem-tsrl export --workdir runs/tank --out policy.onnx
"""

from rem_tsrl.cli import command, flags
from rem_tsrl.deployment.export import export

_MONITOR = flags.define_flag("Include the policy's monitor, which needs a memory.", bool)
_FLAGS = {
    "workdir": flags.WORKDIR,
    "out": flags.define_flag("The .onnx file to write."),
    "allow_unverified": flags.ALLOW_UNVERIFIED,
    "monitor": flags.replace_default(_MONITOR, True),
    "action_mask": flags.define_flag("Add the input even if the dataset had no masks.", bool),
    "algo": flags.CUSTOM_ALGO,
    "seed": flags.define_flag("The seed of the policy. By default the run's first.", int),
}
_GROUPS = [command.Group("Flags", _FLAGS)]
COMMAND = command.Command(
    __doc__, lambda **keywords: print(export(**keywords)), _GROUPS, required=("workdir", "out")
)
