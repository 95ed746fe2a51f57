"""Measurements of jaxdist, beside PyTorch where it has a counterpart."""
