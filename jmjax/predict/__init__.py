"""Risks, trajectories and their accuracy, as arrays."""
