"""Drawing cohorts from a model, through the kernels that fit it."""
