"""Figures from tables. matplotlib is imported when one is drawn."""
