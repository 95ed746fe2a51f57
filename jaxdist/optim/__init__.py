"""When replicas synchronise, and in what order with the optimizer."""
