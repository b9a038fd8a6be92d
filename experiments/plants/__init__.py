"""The simulated plants on which the default settings are evaluated."""

from experiments.plants import classic_control, loops, process, published
from experiments.plants.base import PaddedPlant, Plant, record_dataset, run_episodes

PLANTS: dict[str, Plant] = {
    "tank_idle": process.Tank(irrelevant_sensor_count=15),
    "tank_late": process.Tank(delay=5),
    "tank_quiet": process.Tank(noise=1),
    "tank_all": process.Tank(15, 5, 1),
    "tank_noiseless": process.Tank(noise=0),
    "thermostat": process.Thermostat(),
    "pi_loop": process.PiLoop(),
    "ph_loop": loops.PhLoop(),
    "coupled_zones": loops.CoupledZones(move_probability=0.01),
    "dryer": loops.Dryer(),
    "level_loop": loops.LevelLoop(),
    "steady_dryer": loops.Dryer(loops.Gains(-3, -0.3, 0, 2), 0, unused_sensor_count=12),
    "mild_days": process.MildDays(),
    "cartpole": classic_control.CARTPOLE,
    "acrobot": classic_control.ACROBOT,
    "mountain_car": classic_control.MOUNTAIN_CAR,
    "industrial_100": published.Industrial(100),
    "industrial_25": published.Industrial(25),
    "industrial_40": published.Industrial(40),
    "industrial_10": published.Industrial(10, epsilon=0.4),
    "industrial_33": published.Industrial(33, epsilon=0.1),
    "dmsd": published.Dmsd(),
    "pipeline": published.Pipeline(),
}

__all__ = ["PLANTS", "PaddedPlant", "Plant", "record_dataset", "run_episodes"]
