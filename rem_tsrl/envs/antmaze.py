"""D4RL's AntMaze: Gymnasium's ant in the layouts of Gymnasium-Robotics.

That package's own AntMaze is another task. Its ant has half the time step and five times the
torque, and its maze is mirrored and centred on the origin.
"""

import importlib.resources
import pathlib
import tempfile
from typing import Any, NamedTuple, override
from xml.etree import ElementTree

import numpy as np

from rem_tsrl.envs import gym, legacy_physics


class _Maze(NamedTuple):
    layout_name: str
    goal_cell: tuple[int, int]  # Column and row.
    step_limit: int


_UMAZE = _Maze("U_MAZE", (1, 3), 700)
_MEDIUM = _Maze("MEDIUM_MAZE", (6, 6), 1000)
_LARGE = _Maze("LARGE_MAZE", (9, 7), 1000)
# `play` and `diverse` name datasets, which share their maze's evaluation.
MAZES = {
    **dict.fromkeys(["antmaze-umaze", "antmaze-umaze-diverse"], _UMAZE),
    **dict.fromkeys(["antmaze-medium", "antmaze-medium-play", "antmaze-medium-diverse"], _MEDIUM),
    **dict.fromkeys(["antmaze-large", "antmaze-large-play", "antmaze-large-diverse"], _LARGE),
}
_CELL_SIZE = 4.0  # In metres, as are the next two.
_WALL_HEIGHT = 2.0
_GOAL_RADIUS = 0.5


class AntMazeSimulator(gym.GymSimulator):
    """An ant that starts at the origin. Reaching the goal pays 1, and terminates the episode.

    Attributes:
        goal: The episode's goal, (x, y) in metres. It is not observed, and is sampled at each reset
            as in D4RL's v2 tasks.
    """

    def __init__(self, name: str, seed: int) -> None:
        self._maze = MAZES[name]
        layout = getattr(gym.import_robotics_module("maze.maps"), self._maze.layout_name)
        super().__init__(lambda: _create_ant(layout), seed, self._maze.step_limit)

    @override
    def _reset(self, seed: int | None) -> np.ndarray:
        observation = super()._reset(seed)
        offset = self.gymnasium.np_random.uniform(0, [1, 0.5], (2, 2)).sum(axis=1)
        self.goal, self.is_successful = _locate_cells(self._maze.goal_cell) + offset, False
        return observation

    @override
    def _step(self, action: Any) -> tuple[np.ndarray, Any, Any, Any]:
        observation, _, _, truncated = super()._step(action)
        self.is_successful = bool(np.linalg.norm(observation[:2] - self.goal) <= _GOAL_RADIUS)
        return observation, self.is_successful, self.is_successful, truncated


def _locate_cells(cells: Any) -> np.ndarray:
    """Returns the centres of (column, row) pairs. Cell (1, 1) is at the origin."""
    return _CELL_SIZE * (np.asarray(cells) - 1)


def _create_ant(layout: list[list[int]]) -> Any:
    from gymnasium.envs.mujoco import ant_v5

    with tempfile.TemporaryDirectory() as directory, gym.suppress_mujoco_warnings():
        path = pathlib.Path(directory, "antmaze.xml")
        path.write_bytes(_build_model_xml(layout))
        env = ant_v5.AntEnv(
            xml_file=str(path),
            terminate_when_unhealthy=False,
            exclude_current_positions_from_observation=False,
            include_cfrc_ext_in_observation=False,
        )
    legacy_physics.restore_contacts(env.model)
    legacy_physics.restore_masses(env.model, env.data)
    return env


def _build_model_xml(layout: list[list[int]]) -> bytes:
    """Returns Gymnasium's ant.xml with D4RL's time step, contacts, motors and walls."""
    source = importlib.resources.files("gymnasium.envs.mujoco") / "assets" / "ant.xml"
    root = ElementTree.fromstring(source.read_bytes())
    attributes_by_path = {
        "option": {"timestep": "0.02"},
        "default/geom": {"solimp": "0.8 0.8 0.01"},
        "actuator/motor": {"gear": "30"},
    }
    for path, attributes in attributes_by_path.items():
        for element in root.findall(path):
            element.attrib |= attributes
    (world,) = root.findall("worldbody")
    size = f"{_CELL_SIZE / 2} {_CELL_SIZE / 2} {_WALL_HEIGHT / 2}"
    for x, y in _locate_cells(np.argwhere(layout)[:, ::-1]):
        position = f"{x} {y} {_WALL_HEIGHT / 2}"
        ElementTree.SubElement(world, "geom", type="box", pos=position, size=size, conaffinity="1")
    return ElementTree.tostring(root)
