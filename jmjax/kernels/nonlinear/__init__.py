"""Trajectories that are nonlinear in their parameters: what they can call, and what hazards read."""
