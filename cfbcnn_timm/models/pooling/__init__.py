"""Bilinear poolings: (batch, a_width, locations) and (batch, b_width, locations) -> (batch, size).

Each is created as `Pooling(a_width, b_width, location_count, max_size)`, where a width is a channel count. Its output
length is `size`, which `max_size` limits if it is adjustable. The descriptor applies the signed root and the L2 norm.
"""

import re
from collections.abc import Callable
from typing import Any

from ...runtime.errors import UserError
from .compact import CompactPooling
from .covariance import CovariancePooling
from .full import FullPooling
from .grouped import GroupedPooling
from .mpncov import MatrixRootPooling
from .spatial import SpatialPooling

type PoolingFactory = Callable[[int, int, int, int], Any]

POOLINGS: dict[str, PoolingFactory] = {
    "full": FullPooling,
    "grouped": GroupedPooling,
    "compact": CompactPooling,
    "mpncov": MatrixRootPooling,
    "covariance": CovariancePooling,
    "spatial": SpatialPooling,
}
RESERVED_NAMES = frozenset({*POOLINGS, "attention", "pooled"})


def register_pooling[F: PoolingFactory](name: str) -> Callable[[F], F]:
    """Return a class decorator that makes `name` valid as `pooling`, and after the `@` of a model's name.

    Raises:
        UserError: `name` is built in, or has characters other than letters, digits and `_`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or name in RESERVED_NAMES:
        raise UserError(f"name must be letters, digits and _, and not a built-in option, got {name!r}")

    def add_pooling(factory: F) -> F:
        POOLINGS[name] = factory
        return factory

    return add_pooling
