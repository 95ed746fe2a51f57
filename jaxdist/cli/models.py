"""The built-in models, in flax Linen. Each maps a batch of inputs to a batch of outputs."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdist.training.sequential import sequential


class MLP(nn.Module):
    """Dense layers with ReLU, on flattened inputs."""

    outputs: int
    hidden: Sequence[int] = (256, 256)

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)


class ConvNet(nn.Module):
    """Strided 3x3 convolutions and two dense layers, on `(batch, height, width[, channels])`."""

    outputs: int
    channels: Sequence[int] = (32, 64)
    hidden: int = 128

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        x = x[..., None] if x.ndim == 3 else x
        for width in self.channels:
            x = nn.relu(nn.Conv(width, (3, 3), strides=2)(x))
        return MLP(self.outputs, (self.hidden,))(x)


class Block(nn.Module):
    """A pre-norm transformer layer with causal attention."""

    heads: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        batch, length, width = x.shape
        keys: Any = (None, None) if key is None else jax.random.split(key)
        drop = nn.Dropout(self.dropout, deterministic=key is None)
        # Tokens as rows of one matrix: XLA's CPU products are fastest in two dimensions.
        x = x.reshape(-1, width)
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm()(x))
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
        attention = nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        mixed = (attention @ v).swapaxes(1, 2).reshape(-1, width)
        x += drop(nn.Dense(width, name="out")(mixed), rng=keys[0])
        hidden = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x)))
        x += drop(nn.Dense(width, name="down")(hidden), rng=keys[1])
        return x.reshape(batch, length, width)


class Transformer(nn.Module):
    """A causal language model: tokens `(batch, length)` to logits. Dropout needs a key."""

    vocab_size: int = 256
    context: int = 64
    width: int = 128
    layers: int = 2
    heads: int = 4
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens: jax.Array, key: jax.Array | None = None) -> jax.Array:
        x = nn.Embed(self.vocab_size, self.width, name="embed")(tokens)
        x += nn.Embed(self.context, self.width, name="position")(jnp.arange(tokens.shape[1]))
        block = Block(self.heads, self.dropout, parent=None)
        layers = [
            self.param(f"layer_{number}", lambda key, x: block.init(key, x)["params"], x)
            for number in range(self.layers)
        ]
        x = sequential(
            lambda layer, x, key=None: block.apply({"params": layer}, x, key),
            layers,
            x,
            key=key if self.dropout else None,
        )
        logits = nn.Dense(self.vocab_size, name="head")(nn.LayerNorm()(x.reshape(-1, self.width)))
        return logits.reshape(*tokens.shape, -1)
