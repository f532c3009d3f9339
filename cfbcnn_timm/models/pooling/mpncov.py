"""The matrix square root of the streams' joint second moments (Li et al., 2018), group by group.

The products of two different streams form no symmetric matrix and have no root, so each group stacks its channels from
both. The moments are not centered, as in the other poolings: a 1 x 1 grid has no covariance.
"""

import math

import torch
from torch import Tensor, nn

from .grouped import group_channels, plan_groups

ITERATION_COUNT = 5


def count_triangle_entries(a_width: int, b_width: int = 0) -> int:
    return (a_width + b_width) * (a_width + b_width + 1) // 2


class MatrixRoot(nn.Module):
    """(batch, groups, width, locations) -> the upper triangle of the root of each group's second moments."""

    upper: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(width, width, device="cpu")
        self.register_buffer("upper", rows * width + columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        moments = (x / x.shape[3]) @ x.transpose(2, 3)
        # The Newton-Schulz iteration converges for eigenvalues under 1, which dividing by the trace ensures.
        trace = x.square().mean(3, keepdim=True).sum(2, keepdim=True) + 1e-4
        identity = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
        root, inverse_root = moments / trace, identity
        for _ in range(ITERATION_COUNT):
            step = 1.5 * identity - 0.5 * (inverse_root @ root)
            root, inverse_root = root @ step, step @ inverse_root
        return (root * trace.sqrt()).flatten(2).index_select(2, self.upper).flatten(1)


class MatrixRootPooling(nn.Module):
    def __init__(self, a_width: int, b_width: int, location_count: int, max_size: int) -> None:
        super().__init__()
        self.group_count, self.size = plan_groups(a_width, b_width, max_size, count_triangle_entries)
        self.root = MatrixRoot(math.ceil(a_width / self.group_count) + math.ceil(b_width / self.group_count))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.root(torch.cat([group_channels(a, self.group_count), group_channels(b, self.group_count)], dim=2))
