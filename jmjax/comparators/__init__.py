"""Simpler methods to set beside the joint model."""
