"""Options of the readers of formats other than tables."""

import dataclasses

from rem_tsrl import errors
from rem_tsrl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReaderOptions(Settings):
    """Options of the catalogue and of single formats. Each field's help text documents it."""

    data_root: str = setting("", "Directory or URL of your own copy of a catalogue name's files.")
    split: str = setting(
        "",
        "The split of a TFDS or LeRobot dataset, or a robomimic filter key. By default TFDS's "
        "`train`, or else everything.",
    )
    image_size: tuple[int, ...] = setting(
        (), "Resize every image to N by N pixels, or to HEIGHT,WIDTH.", low=3
    )
    num_envs: int = setting(
        0, "The number of environments whose rows are interleaved in time. 0 detects it."
    )
    time_axis: str = setting(
        "",
        "Which of the two leading axes of a vector environment's arrays is time.",
        choices=("", "0", "1"),
    )
    autoreset_mode: str = setting(
        "",
        "How the recorded environment reset, in Gymnasium's terms. With next_step, the row after "
        "an episode's end is dropped.",
        choices=("", "next_step", "same_step", "disabled"),
    )
    last_reward: str = setting(
        "",
        "Whether to train on the reward of a last step that has no next observation. By default, "
        "only if no other reward varies.",
        choices=("", "train", "ignore"),
    )
    shift_rewards: bool = setting(
        True, "Shift RL Unplugged's Atari rewards one step later, to match the emulator."
    )

    @property
    def target_image_size(self) -> tuple[int, int] | None:
        """The height and width that `image_size` states, if any."""
        if len(self.image_size) > 2:
            raise errors.InputError(f"--image_size takes N or HEIGHT,WIDTH, not {self.image_size}.")
        return (self.image_size[0], self.image_size[-1]) if self.image_size else None
