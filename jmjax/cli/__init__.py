"""The `jmjax` command."""

from jmjax.cli.commands import main

__all__ = ["main"]
