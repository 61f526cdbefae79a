"""Measurements of jmjax. docs/benchmarks.md lists the commands."""
