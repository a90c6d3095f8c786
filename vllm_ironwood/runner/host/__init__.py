"""The runner's work on the host: the request table, packing a step, and reading its results."""
