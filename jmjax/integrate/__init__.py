"""The marginal likelihood: integrating over the random effects."""
