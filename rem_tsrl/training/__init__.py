"""The training loop that every agent and dynamics model shares, and the setup of a run."""
