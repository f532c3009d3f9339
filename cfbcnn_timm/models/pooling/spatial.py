"""The paper's equations 3 to 8 as printed: every location times every location, summed over channels."""

from torch import Tensor, nn

from ...runtime.errors import UserError


class SpatialPooling(nn.Module):
    def __init__(self, a_width: int, b_width: int, location_count: int, max_size: int) -> None:
        super().__init__()
        if a_width != b_width:
            raise UserError(f"pooling='spatial' requires equal channel counts, got {a_width} and {b_width}")
        self.location_count, self.size = location_count, location_count**2

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.shape[2] != self.location_count:
            raise UserError(
                f"pooling='spatial' expected {self.location_count} feature map locations, got {a.shape[2]}; "
                "set img_size to the input size"
            )
        return (a.transpose(1, 2) @ b).flatten(1)
