"""Decisions from measurements: how many nodes, how much memory, which batch and which method."""
