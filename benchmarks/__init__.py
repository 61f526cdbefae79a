"""Measurements of jmjax. `benchmarks.speed` times fits beside other packages; `benchmarks.sampling`, MCMC."""
