"""The papers' experiments, the benchmarks and the demo. Run them with `python -m`."""
