"""Public datasets by name: d4rl/..., d4rl-10k/..., atari/GAME/RUN, minari/ID and tfds:NAME."""

import csv
import importlib.resources
import importlib.util
import json
import os
import re

from rem_tsrl import errors, files
from rem_tsrl.data.downloads import download_file
from rem_tsrl.data.readers import tf

_TSRL_PATH = "pcheng2/TSRL{}d3b1fb6d9447ce7a2fbc9dda55c46807b3f313b5/utils/small_samples"
# Each mirror's URL template. `path` is relative to the first mirror, and `name` is its base name.
_MIRRORS = {
    "d4rl": [
        "http://rail.eecs.berkeley.edu/datasets/offline_rl/{path}",
        "https://huggingface.co/datasets/imone/D4RL/resolve/main/{name}",
    ],
    "d4rl-10k": [
        f"https://raw.githubusercontent.com/{_TSRL_PATH.format('/')}/{{path}}",
        f"https://cdn.jsdelivr.net/gh/{_TSRL_PATH.format('@')}/{{path}}",
    ],
}
_ATARI_URL = "gs://rl_unplugged/atari_episodes_ordered"
_MINARI_URL = "https://huggingface.co/datasets/farama-minari"
ATARI_GAMES = tuple(
    """Alien Amidar Assault Asterix Atlantis BankHeist BattleZone BeamRider Boxing Breakout Carnival
    Centipede ChopperCommand CrazyClimber DemonAttack DoubleDunk Enduro FishingDerby Freeway
    Frostbite Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull KungFuMaster MsPacman
    NameThisGame Phoenix Pong Pooyan Qbert Riverraid RoadRunner Robotank Seaquest SpaceInvaders
    StarGunner TimePilot UpNDown VideoPinball WizardOfWor YarsRevenge Zaxxon""".split()
)
ATARI_RUNS = (1, 2, 3, 4, 5)
_ATARI_NAMES = [f"atari/{game}/{run}" for game in ATARI_GAMES for run in ATARI_RUNS]


def is_catalogue_name(source: str) -> bool:
    """Returns whether a source has the prefix of a catalogue family.

    Args:
        source: A path or a name.
    """
    return source.startswith("tfds:") or source.partition("/")[0] in (*_MIRRORS, "atari", "minari")


def resolve_name(name: str, root: str = "") -> tuple[str, str]:
    """Locates a dataset, and downloads it if necessary.

    Args:
        name: A catalogue name.
        root: The directory or URL of the user's copy, which replaces the public mirrors.

    Returns:
        The dataset's path, and the environment that its name implies, if any.
    """
    if name.startswith("tfds:"):
        return _prepare_tfds(name.removeprefix("tfds:"), root), _infer_env(name)
    family, _, dataset_id = name.partition("/")
    root = root.rstrip("/")
    if family == "minari":
        return _fetch_minari(dataset_id, root), ""
    downloads = list_downloads()
    if name not in (known_names := _ATARI_NAMES if family == "atari" else downloads):
        raise errors.create_unknown_name_error("dataset", name, known_names)
    if family != "atari":
        return _fetch_file(family, root, *downloads[name]), _infer_env(name)
    game, run = dataset_id.split("/")
    if not (directory := files.resolve_path(root or _ATARI_URL) / game).is_dir():
        raise errors.InputError(f"there is no directory {directory}")
    return f"{directory}/run_{run}", f"atari/{game}"


def list_downloads() -> dict[str, tuple[str, str]]:
    """Returns the relative path and SHA-256 of each single-file dataset, by catalogue name."""
    text = importlib.resources.files(__package__).joinpath("catalogue.csv").read_text()
    return {row["name"]: (row["path"], row["sha256"]) for row in csv.DictReader(text.splitlines())}


def _infer_env(name: str) -> str:
    robot_pattern = (
        r"(?:d4rl/|d4rl-10k/|tfds:d4rl_mujoco_|tfds:d4rl_adroit_)"
        r"(hopper|halfcheetah|walker2d|ant|pen|door|hammer|relocate|antmaze-(?:umaze|medium|large))\b"
    )
    if match := re.match(robot_pattern, name):
        return f"d4rl/{match[1]}"
    match = re.match(r"tfds:rlu_atari\w*/([A-Za-z]+)_run", name)
    return f"atari/{match[1]}" if match else ""


def _is_remote(root: str) -> bool:
    return not root or root.startswith(("http://", "https://"))


def _fetch_file(family: str, root: str, path: str, sha256: str) -> str:
    """Returns a file's local path. Under `root`, it may be at `path` or at its base name."""
    name = path.rpartition("/")[2]
    if not _is_remote(root):
        flat_path = files.resolve_path(root) / name
        return str(flat_path if flat_path.exists() else files.resolve_path(root) / path)
    mirror_urls = [template.format(path=path, name=name) for template in _MIRRORS[family]]
    urls = list(dict.fromkeys([f"{root}/{path}", f"{root}/{name}"])) if root else mirror_urls
    return str(download_file(urls, path, sha256))


def _fetch_minari(dataset_id: str, root: str) -> str:
    """Returns Minari's local copy, or downloads from the repository that the ID begins with."""
    if not re.fullmatch(r"(\w[\w-]*/)*\w[\w.-]*-v\d+", dataset_id):
        raise errors.InputError("a Minari name looks like minari/mujoco/hopper/medium-v0")
    minari_root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    local_path = files.resolve_path(minari_root if _is_remote(root) else root) / dataset_id
    if not _is_remote(root) or (not root and local_path.exists()):
        return str(local_path)
    repository, _, subdirectory = f"{dataset_id}/data".partition("/")
    url = f"{root or _MINARI_URL}/{repository}/resolve/main/{subdirectory}"
    metadata_path = download_file([f"{url}/metadata.json"], f"minari/{dataset_id}/metadata.json")
    metadata = json.loads(metadata_path.read_bytes())
    data_format = metadata.get("data_format", "hdf5")
    if data_format not in ("hdf5", "arrow", "parquet"):
        raise errors.InputError(f"it is stored as {data_format!r}, not as HDF5, Arrow or Parquet")
    episode_files = (f"{index}/part-0.{data_format}" for index in range(metadata["total_episodes"]))
    for file in ["main_data.hdf5"] if data_format == "hdf5" else episode_files:
        download_file([f"{url}/{file}"], f"minari/{dataset_id}/{file}")
    return str(metadata_path.parent)


def _prepare_tfds(name: str, data_dir: str) -> str:
    """Returns the directory of a TFDS dataset, which TFDS prepares if necessary."""
    if "://" in data_dir:  # TFDS would access it through TensorFlow's storage client.
        raise errors.InputError(f"in a bucket, give the dataset's directory under {data_dir}")
    builder = tf.import_tfds().builder(name, data_dir=data_dir or None)
    if not builder.is_prepared():
        if name.startswith("rlu_") and not importlib.util.find_spec("apache_beam"):
            raise errors.InputError(
                "TFDS needs Apache Beam to prepare it. atari/GAME/RUN reads the same data directly"
            )
        builder.download_and_prepare()
    return str(builder.data_dir)
