"""Short embeddings of the classifier's input."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

EMBEDDING_SIZE = 1024


class Embedding(nn.Module):
    """(batch, input_size) -> (batch, at most `max_size`), of unit length.

    A longer input is folded with random signs (a count sketch), which preserves inner products on average.
    """

    signs: Tensor

    def __init__(self, input_size: int, max_size: int = EMBEDDING_SIZE) -> None:
        super().__init__()
        self.size = min(input_size, max_size)
        # NumPy guarantees the stream of `RandomState`, so stored embeddings stay comparable with later ones.
        signs = np.random.RandomState(0).choice(np.float32([-1, 1]), input_size)
        self.register_buffer("signs", torch.from_numpy(signs), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.size:
            x = F.pad(x * self.signs, (0, -x.shape[1] % self.size)).unflatten(1, (-1, self.size)).sum(1)
        return F.normalize(x)
