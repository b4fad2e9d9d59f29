"""Partitions, and who holds what: numpy on a grid of host numbers, with no devices."""
