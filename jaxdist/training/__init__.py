"""The trainer: its settings, step, data and loop."""
