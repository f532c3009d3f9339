"""A tensor sketch of the full matrix: each product is added, with a sign, into one bucket (Gao et al., 2016)."""

import torch
from torch import Tensor, nn

# Each location costs two transforms of this length, so it is far below the other poolings' size.
MAX_BUCKET_COUNT = 8192


class CountSketch(nn.Module):
    """The spectrum of a count sketch: (batch, channels, locations) -> (batch, locations, size // 2 + 1)."""

    bucket: Tensor
    sign: Tensor

    def __init__(self, width: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("bucket", torch.randint(size, (width,), generator=generator, device="cpu"))
        self.register_buffer("sign", torch.randint(2, (width,), generator=generator, device="cpu") * 2 - 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2) * self.sign
        buckets = x.new_zeros(x.shape[0], x.shape[1], self.size)
        return torch.fft.rfft(buckets.scatter_add(2, self.bucket.expand_as(x), x))


class CompactPooling(nn.Module):
    def __init__(self, a_width: int, b_width: int, location_count: int, max_size: int) -> None:
        super().__init__()
        self.size = min(max_size, MAX_BUCKET_COUNT)
        generator = torch.Generator().manual_seed(0)
        self.a = CountSketch(a_width, self.size, generator)
        self.b = CountSketch(b_width, self.size, generator)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        spectrum = torch.view_as_real(self.a(a) * self.b(b)).mean(1)
        return torch.fft.irfft(torch.view_as_complex(spectrum), n=self.size)
