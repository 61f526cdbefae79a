"""Precision, compilation, threads and progress."""
