"""Finds the ROMs that the DQN Replay dataset was recorded on, which are those of atari-py 0.2.5.

Half of them differ from ale-py's. `atari_roms.csv` holds their checksums.
"""

import csv
import functools
import hashlib
import importlib.resources
import os
import pathlib

from rem_tsrl import cache, errors, files

ROM_DIRECTORY_VARIABLE = "REM_TSRL_ROMS"
_INSTALL_COMMAND = (
    "pip install --target roms --no-deps --only-binary :all: --python-version 3.7 "
    "--platform manylinux1_x86_64 atari-py==0.2.5"
)


def find_replay_rom(rom_id: str, bundled_path: pathlib.Path) -> pathlib.Path:
    """Finds a game's ROM by its checksum, in ale-py or under `REM_TSRL_ROMS`.

    Args:
        rom_id: ALE's name for the game, such as `space_invaders`.
        bundled_path: The ROM that ale-py ships.

    Returns:
        `bundled_path` if that is the dataset's ROM, or else a cached copy of the user's.
    """
    checksum, directory = read_checksums().get(rom_id), os.environ.get(ROM_DIRECTORY_VARIABLE, "")
    if checksum in (None, _compute_checksum(bundled_path.read_bytes())):
        return bundled_path
    if directory and checksum in (roms := _read_roms(directory)):
        # ALE identifies a ROM with an unknown checksum by its file name.
        path = cache.get_directory() / "roms" / f"{rom_id}.bin"
        files.write_atomically(path, roms[checksum])
        return path
    detail = f"{directory} has no .bin file with its MD5, {checksum}. " if directory else ""
    raise errors.InputError(
        f"The DQN Replay dataset was recorded on another ROM of {rom_id} than ale-py's, so a score "
        f"there would mislead. {detail}If you may use atari-py's ROMs, run `{_INSTALL_COMMAND}` "
        f"and set {ROM_DIRECTORY_VARIABLE} to that directory. To train without scores, "
        "pass --env none."
    )


def read_checksums() -> dict[str, str]:
    """Returns the MD5 checksum of each of the dataset's ROMs, by ALE's name for the game."""
    text = importlib.resources.files(__package__).joinpath("atari_roms.csv").read_text()
    return {row["rom"]: row["md5"] for row in csv.DictReader(text.splitlines())}


@functools.cache
def _read_roms(directory: str) -> dict[str, bytes]:
    with files.open_local_copy(files.resolve_path(directory)) as local_directory:
        roms = [path.read_bytes() for path in local_directory.rglob("*.bin")]
    return {_compute_checksum(rom): rom for rom in roms}


def _compute_checksum(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
