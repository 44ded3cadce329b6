"""Weights, settings and tokenizers from the Hugging Face hub, by model name."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

type Params = dict[str, Any]


def weights(model: str) -> Params:
    """The float weights as nested dicts: "a.0.b" becomes `params["a"]["0"]["b"]`."""
    params: Params = {}
    for name, array in load_file(hf_hub_download(model, "model.safetensors")).items():
        if np.issubdtype(array.dtype, np.floating):
            *scopes, leaf = name.split(".")
            node = params
            for scope in scopes:
                node = node.setdefault(scope, {})
            node[leaf] = array
    return params


def in_order(layers: Params) -> list[Params]:
    """Numbered layers, first to last. JAX sorts dict keys as text, which puts "10" before "2"."""
    return [layers[number] for number in sorted(layers, key=int)]


def config(model: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())


def tokenizer_settings(model: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_bytes())


def tokenizer(model: str) -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
