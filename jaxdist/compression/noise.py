"""Cheap pseudo-random bits. `jax.random` compiles a loop for each shape; this fuses."""

import jax
import jax.numpy as jnp


def hashed(count: int, seed: jax.Array) -> jax.Array:
    """`count` well-mixed `uint32` values that follow from a `uint32` seed."""
    x = jnp.arange(count, dtype=jnp.uint32) + seed
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * jnp.uint32(multiplier)
    return x
