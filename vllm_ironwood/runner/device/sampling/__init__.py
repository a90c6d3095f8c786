"""Sampling on the devices. Arrays go by request index, over all ranks; each device has a slice of the vocabulary."""
