"""Aligns pairs of grayscale thumbnails, and scores whether one is a copy of the other."""

import torch
import torch.nn.functional as F
from torch import Tensor

THUMBNAIL_SIZE = 64
PYRAMID = ((16, 4), (32, 3))  # (side length, Gauss-Newton iterations)
BLOCK_SIZE = 6
NOISE_VARIANCE = 0.01  # relative to the image's variance; detail below it is ignored
MIN_OVERLAP = 0.4


def warp_images(images: Tensor, transforms: Tensor, size: int) -> Tensor:
    """Sample (batch, channels, height, width) at the affine `transforms` (batch, 3, 3) of a grid in [-1, 1]."""
    grid = F.affine_grid(transforms[:, :2], [len(images), 1, size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _create_grid(size: int) -> Tensor:
    """Return the homogeneous coordinates (3, size * size) of the pixel centers."""
    axis = (torch.arange(size) + 0.5) * 2 / size - 1
    return torch.stack([axis.repeat(size), axis.repeat_interleave(size), torch.ones(size * size)])


def _standardize(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return x (batch, pixels) with mean 0 and variance 1 within `mask`, and the factor that it was scaled by."""
    count = mask.sum(1, keepdim=True).clamp_min(1)
    x = x - (x * mask).sum(1, keepdim=True) / count
    scale = ((x.square() * mask).sum(1, keepdim=True) / count + 1).rsqrt()
    return x * scale, scale


def _overlay(a: Tensor, b: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `a` and the warped `b`, both flat and standardized, the mask of their overlap, and `a`'s scale."""
    size = a.shape[-1]
    mask = ((transforms[:, :2] @ _create_grid(size)).abs().amax(1) < 1 - 1 / size).float()
    x, scale = _standardize(a.flatten(1), mask)
    return x, _standardize(warp_images(b, transforms, size).flatten(1), mask)[0], mask, scale


def compute_match_scores(first: Tensor, second: Tensor, transforms: Tensor) -> Tensor:
    """Return the correlation of fine detail in the worst-matching region, after refining `transforms`.

    A copy matches everywhere. Two photos from one fixed camera match in the background only, and so score low.
    """
    a, b = (F.avg_pool2d(x[:, None].float(), 2) for x in (first, second))
    for size, iteration_count in PYRAMID:
        small_a, small_b = (F.adaptive_avg_pool2d(x, size) for x in (a, b))
        gradients = torch.stack(torch.gradient(small_a[:, 0], spacing=2 / size, dim=(2, 1)), 1).flatten(2)
        jacobian = (gradients[:, :, None] * _create_grid(size)).flatten(1, 2)
        for _ in range(iteration_count):  # the inverse compositional Lucas-Kanade algorithm
            x, y, mask, scale = _overlay(small_a, small_b, transforms)
            weighted = jacobian * (mask * scale)[:, None]
            step = torch.linalg.solve_ex(weighted @ weighted.mT + torch.eye(6), weighted @ (y - x)[..., None])[0]
            transforms = transforms @ torch.linalg.inv_ex(torch.eye(3) + F.pad(step.view(-1, 2, 3), (0, 0, 0, 1)))[0]

    size = THUMBNAIL_SIZE
    x, y, mask, _ = _overlay(first[:, None].float(), second[:, None].float(), transforms.nan_to_num().clamp(-9, 9))
    x, y, mask = (F.avg_pool2d(z.view(-1, 1, size, size), 2) for z in (x, y, mask))
    x, y = (z - F.avg_pool2d(z, 5, 1, 2, count_include_pad=False) for z in (x, y))
    mask = -F.max_pool2d(-mask.floor(), 3, 1, 1)
    products = torch.cat([x * y, x * x, y * y], 1) * mask
    xy, xx, yy = F.avg_pool2d(products, BLOCK_SIZE, BLOCK_SIZE // 2).flatten(2).unbind(1)
    scores = ((xy + NOISE_VARIANCE) / ((xx + NOISE_VARIANCE) * (yy + NOISE_VARIANCE)).sqrt()).amin(1)
    overall = xy.sum(1) / (xx.sum(1) * yy.sum(1)).sqrt().clamp_min(1e-6)
    return torch.minimum(scores, overall) * (mask.mean((1, 2, 3)) >= MIN_OVERLAP)
