"""The command line."""

from jsoftmin._cli.commands import main

__all__ = ["main"]
