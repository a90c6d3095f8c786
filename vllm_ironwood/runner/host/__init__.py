"""The runner's work on the host: the request table, packing a step, reading its results, and copying blocks."""
