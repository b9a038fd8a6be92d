"""Runs the command line for `python -m rem_tsrl`."""

from rem_tsrl.cli import main

main()
