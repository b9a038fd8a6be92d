"""The files of a run: its config, checkpoints, metrics and summary."""
