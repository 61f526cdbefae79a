"""The `jmjax` command."""

from __future__ import annotations

from jmjax.cli.commands import main

__all__ = ["main"]
