"""The matrix square root of each stream's own covariance, group by group. It has no products of two streams."""

import math

import torch
from torch import Tensor, nn

from .grouped import group_channels, plan_groups
from .mpncov import MatrixRoot, count_triangle_entries

GROUP_WIDTH = 64  # channels, approximately; groups of 128 were no more accurate


class CovariancePooling(nn.Module):
    """`a` and `b` must be centered. The output has a part for each, whose lengths are `part_sizes`."""

    def __init__(self, a_width: int, b_width: int, location_count: int, max_size: int) -> None:
        super().__init__()
        self.group_counts, self.part_sizes, self.roots = [], [], nn.ModuleList()
        for width in (a_width, b_width):
            limit = min(max_size // 2, math.ceil(width / GROUP_WIDTH) * count_triangle_entries(GROUP_WIDTH))
            group_count, size = plan_groups(width, width, limit, lambda count, _: count_triangle_entries(count))
            self.group_counts.append(group_count)
            self.part_sizes.append(size)
            self.roots.append(MatrixRoot(math.ceil(width / group_count)))
        self.size = sum(self.part_sizes)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        streams = zip((a, b), self.group_counts, self.roots, strict=True)
        return torch.cat([root(group_channels(x, group_count)) for x, group_count, root in streams], dim=1)
