"""Measurements of jmjax. `python -m benchmarks.speed` times it beside other packages."""
