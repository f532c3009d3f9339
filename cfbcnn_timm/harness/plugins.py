"""The poolings and backbones that a user has registered, for the profiling subprocess and for the keys of records."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cloudpickle
from timm.models import generate_default_cfgs, get_arch_pretrained_cfgs, is_model, model_entrypoint, register_model

from ..models.pooling import POOLINGS, RESERVED_NAMES
from ..runtime.hashing import compute_hash


@dataclass(frozen=True)
class Plugins:
    poolings: dict[str, Any]
    backbones: dict[str, tuple[Any, dict[str, Any]]]  # the entry point and the configurations of each architecture

    @classmethod
    def find_used(cls, pooling: str | None, backbones: Iterable[str]) -> "Plugins":
        """Return those of `pooling` and `backbones` that are not built into this package or timm."""
        entry_points = {name.partition(".")[0]: model_entrypoint(name) for name in backbones}
        return cls(
            {pooling: POOLINGS[pooling]} if pooling and pooling not in RESERVED_NAMES else {},
            {
                name: (function, get_arch_pretrained_cfgs(name))
                for name, function in entry_points.items()
                if not function.__module__.startswith("timm.")
            },
        )

    def register_missing(self) -> None:
        """Register those that were defined in another process's main module, which no import repeats."""
        POOLINGS.update(self.poolings)
        for name, (function, cfgs) in self.backbones.items():
            if not is_model(name):
                vars(sys.modules[function.__module__])["default_cfgs"] = generate_default_cfgs(cfgs)
                register_model(function)

    def hash_sources(self) -> list[str]:
        """Return a hash of each one's source file or, if it was defined interactively, of its bytecode."""
        hashes = []
        for factory in [*self.poolings.values(), *(function for function, _ in self.backbones.values())]:
            try:
                hashes.append(compute_hash(inspect.getsource(sys.modules[factory.__module__])))
            except (AttributeError, OSError, TypeError):
                hashes.append(compute_hash(cloudpickle.dumps(factory).hex()))
        return hashes
