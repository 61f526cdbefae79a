"""Starting values, the optimiser and standard errors."""
