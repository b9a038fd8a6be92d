"""Timings. Run each on an idle machine with `python -m experiments.benchmarks.NAME`."""
