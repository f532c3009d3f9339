"""Every channel of one stream times every channel of the other, averaged over locations (Lin et al., 2015)."""

from torch import Tensor, nn


class FullPooling(nn.Module):
    def __init__(self, a_width: int, b_width: int, location_count: int, max_size: int) -> None:
        super().__init__()
        self.size = a_width * b_width

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return ((a / a.shape[2]) @ b.transpose(1, 2)).flatten(1)
