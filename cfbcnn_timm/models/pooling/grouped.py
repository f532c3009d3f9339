"""The diagonal blocks of the full matrix: exact products, within a size limit, with no parameters."""

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...runtime.errors import UserError


def plan_groups(a_width: int, b_width: int, max_size: int, count_entries: Callable[[int, int], int]) -> tuple[int, int]:
    """Return (group count, size): the fewest groups within `max_size`, or up to 2x that to divide both widths."""
    counts = range(1, min(a_width, b_width) + 1)
    sizes = {count: count * count_entries(math.ceil(a_width / count), math.ceil(b_width / count)) for count in counts}
    valid_counts = [count for count in counts if sizes[count] <= max_size]
    if not valid_counts:
        raise UserError(f"descriptor_size must be at least {min(sizes.values())} per pair of streams, got {max_size}")
    divisors = [n for n in valid_counts if n <= 2 * valid_counts[0] and a_width % n == b_width % n == 0]
    group_count = (divisors or valid_counts)[0]
    return group_count, sizes[group_count]


def group_channels(x: Tensor, group_count: int) -> Tensor:
    """(batch, channels, locations) -> (batch, group_count, group width, locations)."""
    # Repeat the first channels as padding. Zeros would discard the other stream's channels in the last group.
    if padding := -x.shape[1] % group_count:
        x = torch.cat([x, x[:, :padding]], dim=1)
    return x.unflatten(1, (group_count, x.shape[1] // group_count))


class GroupedPooling(nn.Module):
    def __init__(self, a_width: int, b_width: int, location_count: int, max_size: int) -> None:
        super().__init__()
        self.group_count, self.size = plan_groups(a_width, b_width, max_size, operator.mul)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = group_channels(a / a.shape[2], self.group_count), group_channels(b, self.group_count)
        return (a @ b.transpose(2, 3)).flatten(1)
