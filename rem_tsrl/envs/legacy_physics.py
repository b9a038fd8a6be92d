"""The physics of MuJoCo 2.0, which recorded D4RL's data, on a current MuJoCo model."""

from typing import Any

import numpy as np

from rem_tsrl import errors


def restore_contacts(model: Any, *, convex: bool = False) -> None:
    """Halves the contact margins, because MuJoCo 2.0 took the larger of two and not their sum.

    Args:
        model: The `MjModel` to change.
        convex: Whether to select that version's convex collider too: libccd, with one contact.
    """
    flags = errors.import_optional("mujoco", extra="mujoco").mjtDisableBit
    model.geom_margin[:] /= 2
    if convex:  # Releases without the second flag default to one contact.
        model.opt.disableflags |= int(flags.mjDSBL_NATIVECCD)
        model.opt.disableflags |= int(getattr(flags, "mjDSBL_MULTICCD", 0))


def restore_masses(model: Any, data: Any, total_mass: float | None = None) -> None:
    """Gives the capsules of a legged robot the masses and inertias of MuJoCo 2.0.

    Args:
        model: The `MjModel` to change.
        data: Its `MjData`, which is overwritten.
        total_mass: The mass in kilograms to scale the robot to, if its XML file states one.
    """
    mujoco = errors.import_optional("mujoco", extra="mujoco")
    for body in range(1, model.nbody):
        _set_cylinder_inertia(mujoco, model, body)
    if total_mass:
        mujoco.mj_setTotalmass(model, total_mass)
    mujoco.mj_setConst(model, data)


def _set_cylinder_inertia(mujoco: Any, model: Any, body: int) -> None:
    """Gives a body's capsules the mass and inertia of cylinders, as MuJoCo 2.0 computed them."""
    geoms = np.flatnonzero(model.geom_bodyid == body)
    if (model.geom_type[geoms] != mujoco.mjtGeom.mjGEOM_CAPSULE).any():
        return  # Only Ant's torso, a sphere.
    radius, half_length = model.geom_size[geoms, :2].T
    capsule_volume = np.pi * radius**2 * (2 * half_length + 4 * radius / 3)
    length = 2 * half_length + radius
    mass = model.body_mass[body] / capsule_volume.sum() * np.pi * radius**2 * length
    transverse = mass * (3 * radius**2 + length**2) / 12  # Moments of inertia of each cylinder.
    axial = mass * radius**2 / 2

    center = np.average(model.geom_pos[geoms], axis=0, weights=mass)
    inertia = np.zeros((3, 3))
    for i, geom in enumerate(geoms):
        axis, offset = np.empty(3), model.geom_pos[geom] - center
        mujoco.mju_rotVecQuat(axis, np.array([0.0, 0.0, 1.0]), model.geom_quat[geom])
        inertia += transverse[i] * np.eye(3) + (axial[i] - transverse[i]) * np.outer(axis, axis)
        inertia += mass[i] * (offset @ offset * np.eye(3) - np.outer(offset, offset))

    model.body_mass[body], model.body_ipos[body] = mass.sum(), center
    if len(geoms) == 1:
        model.body_inertia[body] = transverse[0], transverse[0], axial[0]
    else:
        principal_moments, orientation = model.body_inertia[body], model.body_iquat[body]
        mujoco.mju_eig3(principal_moments, np.empty(9), orientation, inertia.ravel())
