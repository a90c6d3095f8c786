"""Sampling on the devices. Rows are seats, of all ranks; each device has its own slice of the vocabulary."""
