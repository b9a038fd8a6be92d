"""Sweep definitions, and launchers that start them on a TPU pod or under Slurm."""
