"""Keys for caches, checkpoints and records. They depend on values alone, never on class names or `repr()`."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

HASH_LENGTH = 20


def compute_hash(*values: object) -> str:
    """Hash JSON values, NumPy arrays and dataclasses.

    A dataclass field at its default is omitted, so that adding a field changes no existing key.
    """
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_encode_value).encode()).hexdigest()[:HASH_LENGTH]


def _encode_value(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return [value.shape, value.dtype.str, xxhash.xxh3_128_hexdigest(value.tobytes())]
    fields = dataclasses.fields(value)  # raises TypeError for any other type
    return {field.name: getattr(value, field.name) for field in fields if getattr(value, field.name) != field.default}


def derive_seed(seed: int, *namespace: object) -> int:
    """Return a seed that depends on `seed` and `namespace` alone, and not on earlier uses of any generator."""
    return int(compute_hash(seed, *namespace)[:15], 16)


def hash_weights(module: nn.Module) -> str:
    """Hash the names, shapes and values of the parameters and buffers of `module`."""
    hasher = xxhash.xxh3_128()
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        hasher.update(json.dumps([name, tensor.shape]).encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
    return hasher.hexdigest()[:HASH_LENGTH]
