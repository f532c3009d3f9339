"""The classification head."""

from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.devices import check_memory_capacity


def create_linear_layer(input_size: int, output_size: int, **factory_kwargs: Any) -> nn.Module:
    check_memory_capacity(input_size, output_size, torch.device(factory_kwargs["device"]))
    return nn.Linear(input_size, output_size, **factory_kwargs) if output_size else nn.Identity()


class Head(nn.Module):
    """Dropout, the paper's hidden layer unless `hidden_size` is 0, and the classifier `fc`."""

    def __init__(self, input_size: int, hidden_size: int, class_count: int, drop_rate: float, **kwargs: Any) -> None:
        super().__init__()
        self.drop, self.hidden = nn.Dropout(drop_rate), nn.Sequential()
        if hidden_size:
            self.hidden.extend([create_linear_layer(input_size, hidden_size, **kwargs), nn.ReLU(), nn.Dropout(0.2)])
        self.fc = create_linear_layer(hidden_size or input_size, class_count, **kwargs)

    def forward(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """(batch, input_size) -> (batch, class_count), or the input of `fc` if `pre_logits` is set."""
        x = self.hidden(self.drop(x))
        return x if pre_logits else self.fc(x)
