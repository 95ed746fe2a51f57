"""GPT-2 in plain JAX, without dropout, and LoRA adapters for it.

The parameters are nested as the checkpoint names them: `h.0.attn.c_attn.weight` is
`params["h"][0]["attn"]["c_attn"]["weight"]`. So `jd.export_safetensors` writes the same names back.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxdist as jd

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    """What the weights' shapes do not say."""

    heads: int
    epsilon: float


def find(model: str, name: str) -> Path:
    """The file `name` of `model`, which is a folder or a name on the Hugging Face Hub."""
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def load(model: str) -> tuple[Config, Params]:
    """A pretrained model's settings, and its weights as NumPy arrays."""
    settings = json.loads(find(model, "config.json").read_text())
    if (settings.get("model_type"), settings.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError(f"{model} is not a GPT-2 with the standard activation, gelu_new.")
    params: Params = {}
    for name, array in load_file(find(model, "model.safetensors")).items():
        # Stored causal masks are not weights, and the output layer is the embedding again.
        if name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight")):
            continue
        *parents, leaf = name.removeprefix("transformer.").split(".")
        node = params
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = array.astype(np.float32, copy=False)
    params["h"] = [params["h"][str(number)] for number in range(settings["n_layer"])]
    return Config(settings["n_head"], settings["layer_norm_epsilon"]), params


def apply(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """The next-token logits for `tokens` of shape `(batch, length)`."""
    embedding = params["wte"]["weight"]
    x = embedding[tokens] + params["wpe"]["weight"][: tokens.shape[1]]
    x = jd.sequential(functools.partial(_block, config), params["h"], x)
    return _norm(config, params["ln_f"], x) @ embedding.T


def _block(config: Config, layer: Params, x: jax.Array) -> jax.Array:
    qkv = _dense(layer["attn"]["c_attn"], _norm(config, layer["ln_1"], x))
    q, k, v = (part.reshape(*x.shape[:2], config.heads, -1) for part in jnp.split(qkv, 3, -1))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += _dense(layer["attn"]["c_proj"], mixed.reshape(x.shape))
    hidden = _dense(layer["mlp"]["c_fc"], _norm(config, layer["ln_2"], x))
    return x + _dense(layer["mlp"]["c_proj"], jax.nn.gelu(hidden, approximate=True))


def _dense(layer: Params, x: jax.Array) -> jax.Array:
    y = x @ layer["weight"] + layer["bias"]
    return y + x @ layer["lora_a"] @ layer["lora_b"] if "lora_a" in layer else y


def _norm(config: Config, layer: Params, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.mean(centred**2, -1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + config.epsilon) * layer["weight"] + layer["bias"]


def init_adapters(backbone: Params, rank: int, key: jax.Array) -> list[Params]:
    """Two factors for each layer's query, key and value projection. Their product starts at 0."""
    inputs, outputs = backbone["h"][0]["attn"]["c_attn"]["weight"].shape
    return [
        {
            "lora_a": jax.random.normal(own, (inputs, rank)) * inputs**-0.5,
            "lora_b": jnp.zeros((rank, outputs)),
        }
        for own in jax.random.split(key, len(backbone["h"]))
    ]


def attach(backbone: Params, adapters: list[Params]) -> Params:
    """Parameters for `apply`, with the factors kept apart so that their gradient stays small."""
    params = jax.tree.map(lambda leaf: leaf, backbone)  # new containers, the same arrays
    for layer, adapter in zip(params["h"], adapters, strict=True):
        layer["attn"]["c_attn"] |= adapter
    return params


def merge(backbone: Params, adapters: list[Params]) -> Params:
    """An ordinary GPT-2 that computes what `backbone` does with `adapters`."""
    params = attach(backbone, adapters)
    for layer in params["h"]:
        dense = layer["attn"]["c_attn"]
        dense["weight"] = dense["weight"] + dense.pop("lora_a") @ dense.pop("lora_b")
    return params
