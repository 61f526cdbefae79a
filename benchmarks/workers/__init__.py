"""Programs that take one measurement each, in a process of their own, and write it as JSON."""
