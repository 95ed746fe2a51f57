"""A run's folder: checkpoints, history and identity."""
