"""One module for each section of the speed report, each with a `measure(bench)`."""
