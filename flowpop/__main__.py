"""Lets `python -m flowpop` run the command line."""

from flowpop.cli import main

main()
