"""Ridge regression on descriptors, which fits a classifier in closed form."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.sampling import AugmentedViews, ViewSampler
from ..data.tensor_store import TensorStore
from ..kernels.onednn import multiply_matrices
from ..runtime.batching import split_into_batches
from ..runtime.distributed import DistributedContext

MAX_BLOCK_ROWS = 3072
MAX_BLOCK_BYTES = 2**30
SOLVER_ITERATION_COUNT = 4
MAX_EXACT_ROWS = 12288  # their Gram matrix takes 0.6 GB
MAX_AUGMENTED_ROWS = MAX_EXACT_ROWS  # further views are omitted past this row count, where they cost more and gain less
TILE_ROWS = 1024
COLUMN_BLOCK_SIZE = 2048  # columns converted to fp32 at a time


class RidgeProblem(NamedTuple):
    """The functions take row indices, and give centered, weighted values."""

    row_count: int
    penalty: float
    load_rows: Callable[[np.ndarray], Callable[[slice], Tensor]]  # returns a function of a slice of columns
    get_targets: Callable[[np.ndarray], Tensor]


def count_ridge_views(image_count: int, view_count: int, cached_view_count: int) -> int:
    """Return how many of the requested `view_count` views of each image a fit uses."""
    return min(view_count, cached_view_count or view_count, max(1, MAX_AUGMENTED_ROWS // image_count))


def select_ridge_samples(
    sampler: ViewSampler, view_count: int, cached_view_count: int
) -> tuple[AugmentedViews, np.ndarray]:
    """Return views, and the rows of up to `view_count` views of each image."""
    image_count = len(sampler.images.split)
    view_count = count_ridge_views(image_count, view_count, cached_view_count)
    return sampler.create_fixed_views(cached_view_count or view_count), np.arange(view_count * image_count)


def compute_moments(
    descriptors: TensorStore, weights: np.ndarray, part_sizes: Sequence[int], context: DistributedContext
) -> tuple[Tensor, list[float]]:
    """Return the weighted mean of the rows, and the total variance of each part of the columns."""
    fractions = torch.from_numpy(weights / weights.sum()).float().to(context.device)
    moments = torch.zeros(2, sum(part_sizes), dtype=torch.float64)
    for rows in _split_local_rows(len(weights), context):
        x = descriptors.get_batch(rows).float()
        moments += torch.stack([fractions[rows] @ x, fractions[rows] @ x.square()]).cpu()
    mean, mean_square = context.all_reduce_sum(moments.float().to(context.device))
    return mean, compute_part_variances(mean, mean_square, part_sizes)


def compute_part_variances(mean: Tensor, mean_square: Tensor, part_sizes: Sequence[int]) -> list[float]:
    # Scaling a nearly constant part to the others' variance would only amplify its rounding errors.
    minimum = max(1e-6 * float(mean_square.sum()), 1e-20)
    parts = zip(mean.split(list(part_sizes)), mean_square.split(list(part_sizes)), strict=True)
    return [max(float((b - a.square()).sum()), 1e-4 * float(b.sum()), minimum) for a, b in parts]


def solve_ridge(
    descriptors: TensorStore,
    targets: np.ndarray | Tensor,
    class_count: int,
    weights: np.ndarray,
    penalty: float,
    context: DistributedContext,
    part_sizes: Sequence[int] = (),
    part_variances: Sequence[float] = (),
) -> tuple[Tensor, Tensor]:
    """Return W (width, classes) and b that minimize sum(weights |x W + b - y|^2) + penalty variance |W|^2.

    `targets` are labels, whose one-hot rows are y, or y itself. `variance` is the descriptors' total variance.
    If `part_sizes` divides the columns, x has its parts scaled to equal variance, and W includes that scaling.
    The variances are those of the rows, unless `part_variances` gives them. The ranks divide the work.
    """
    device, width = context.device, descriptors.get_batch(np.arange(1)).shape[1]
    sizes, row_count = list(part_sizes) or [width], len(targets)
    mean, variances = compute_moments(descriptors, weights, sizes, context)
    variances = list(part_variances) or variances
    column_scales = torch.from_numpy(np.repeat(np.sqrt(variances[0] / np.array(variances)), sizes)).float().to(device)
    penalty *= variances[0] * len(sizes)
    y = torch.as_tensor(targets, device=device)
    fractions = torch.from_numpy(weights / weights.sum()).float().to(device)
    prior = (
        fractions @ y if y.ndim == 2 else torch.from_numpy(np.bincount(targets, weights, class_count) / weights.sum())
    )
    prior, scales = prior.float().to(device), torch.from_numpy(np.sqrt(weights)).float().to(device)[:, None]

    def get_targets(rows: np.ndarray) -> Tensor:
        return ((y[rows] if y.ndim == 2 else F.one_hot(y[rows], class_count)) - prior).mul_(scales[rows])

    def load_rows(rows: np.ndarray) -> Callable[[slice], Tensor]:
        x, scale = descriptors.get_batch(rows), scales[rows]

        def get_columns(columns: slice) -> Tensor:
            values = (x[:, columns] - mean[columns]).float().mul_(scale)
            return values.mul_(column_scales[columns]) if len(sizes) > 1 else values

        return get_columns

    solve = (
        _solve_primal if width <= MAX_BLOCK_ROWS else _solve_dual if row_count <= MAX_EXACT_ROWS else _solve_by_blocks
    )
    weight = torch.zeros(class_count, width, device=device)  # as the classifier stores it
    solve(RidgeProblem(row_count, penalty, load_rows, get_targets), weight, context)
    weight *= column_scales
    return weight.T, prior - weight @ mean


def _split_local_rows(row_count: int, context: DistributedContext) -> list[np.ndarray]:
    return split_into_batches(np.arange(row_count)[context.rank :: context.world_size], 256)


def _split_columns(width: int) -> list[slice]:
    return [slice(start, start + COLUMN_BLOCK_SIZE) for start in range(0, width, COLUMN_BLOCK_SIZE)]


def _factorize(gram: Tensor, penalty: float) -> Tensor:
    """Overwrite the lower triangle of `gram` with its Cholesky factor, by blocks, so that it is never copied."""
    gram.diagonal().add_(penalty)
    for start in range(0, len(gram), TILE_ROWS):
        stop = start + TILE_ROWS
        panel = gram[start:, start:stop]
        if start:
            panel -= gram[start:, :start] @ gram[start:stop, :start].T
        # Non-finite values are reported when the step is saved.
        panel[:TILE_ROWS] = factor = torch.linalg.cholesky_ex(panel[:TILE_ROWS]).L
        panel[TILE_ROWS:] = torch.linalg.solve_triangular(factor.T, panel[TILE_ROWS:], upper=True, left=False)
    return gram


def _solve_factorized(factor: Tensor, y: Tensor) -> Tensor:
    """`torch.cholesky_solve` would copy `factor`."""
    y = torch.linalg.solve_triangular(factor, y, upper=False)
    return torch.linalg.solve_triangular(factor.T, y, upper=True)


def _solve_primal(problem: RidgeProblem, weight: Tensor, context: DistributedContext) -> None:
    sums = weight.new_zeros(weight.shape[1], sum(weight.shape))
    for rows in _split_local_rows(problem.row_count, context):
        x = problem.load_rows(rows)(slice(None))
        sums += multiply_matrices(x.T, torch.cat([problem.get_targets(rows), x], dim=1))
    moment, gram = context.all_reduce_sum(sums).split(list(weight.shape), dim=1)
    weight.copy_(_solve_factorized(_factorize(gram.contiguous(), problem.penalty), moment).T)


def _solve_dual(problem: RidgeProblem, weight: Tensor, context: DistributedContext) -> None:
    """Solve the dual problem exactly, with two tiles of rows in memory at a time. The ranks divide the columns."""
    tile_size = int(np.clip(MAX_BLOCK_BYTES // (16 * weight.shape[1]), 16, TILE_ROWS))
    tiles = split_into_batches(np.arange(problem.row_count), tile_size)
    column_blocks = _split_columns(weight.shape[1])[context.rank :: context.world_size]
    gram = weight.new_zeros(problem.row_count, problem.row_count)
    for index, rows in enumerate(context.show_progress(tiles, "fit head")):
        blocks = list(map(problem.load_rows(rows), column_blocks))
        gram_rows = gram[rows[0] : rows[-1] + 1].split(tile_size, dim=1)
        for x in blocks:
            _add_lower_gram(gram_rows[index], x)
        for other_rows, tile in zip(tiles[:index], gram_rows, strict=False):
            for x, other in zip(blocks, map(problem.load_rows(other_rows), column_blocks), strict=True):
                tile += multiply_matrices(x, other.T)
    factor = _factorize(context.all_reduce_sum(gram), problem.penalty)
    dual = _solve_factorized(factor, problem.get_targets(np.arange(problem.row_count)))
    del factor, gram, gram_rows, blocks
    for rows in tiles:
        _add_dual_update(weight, dual[rows], problem.load_rows(rows), column_blocks)
    context.all_reduce_sum(weight)


def _solve_by_blocks(problem: RidgeProblem, weight: Tensor, context: DistributedContext) -> None:
    """Block Gauss-Seidel on the dual problem, in time that is linear in the rows. The ranks divide the columns."""
    row_count, penalty = problem.row_count, problem.penalty
    block_size = int(np.clip(MAX_BLOCK_BYTES // (4 * weight.shape[1]), 64, MAX_BLOCK_ROWS))
    blocks = np.array_split(np.random.default_rng(0).permutation(row_count), math.ceil(row_count / block_size))
    column_blocks = _split_columns(weight.shape[1])[context.rank :: context.world_size]
    dual = weight.new_zeros(row_count, len(weight))
    factors: dict[int, Tensor] = {}
    for index in context.show_progress(list(range(len(blocks))) * SOLVER_ITERATION_COUNT, "fit head"):
        rows, is_new = blocks[index], index not in factors
        get_columns, y = problem.load_rows(rows), problem.get_targets(rows)
        fitted, gram = torch.zeros_like(y), y.new_zeros((len(rows), len(rows)) if is_new else 0)
        for columns in column_blocks:
            x = get_columns(columns)
            fitted += multiply_matrices(x, weight[:, columns].contiguous().T)
            if is_new:
                _add_lower_gram(gram, x)
        if is_new:
            factors[index] = _factorize(context.all_reduce_sum(gram), penalty)
        update = _solve_factorized(factors[index], y - context.all_reduce_sum(fitted) - penalty * dual[rows])
        dual[rows] += update
        _add_dual_update(weight, update, get_columns, column_blocks)
        del get_columns  # so that two blocks are never in memory
    context.all_reduce_sum(weight)


def _add_dual_update(
    weight: Tensor, update: Tensor, get_columns: Callable[[slice], Tensor], column_blocks: list[slice]
) -> None:
    for columns in column_blocks:
        weight[:, columns] += multiply_matrices(update.T, get_columns(columns))


def _add_lower_gram(gram: Tensor, x: Tensor) -> None:
    """Add the lower triangle of x x^T, which is all that a Cholesky factorization reads, for about half the work."""
    for start in range(0, len(x), 384):
        gram[start:, start : start + 384] += multiply_matrices(x[start:], x[start : start + 384].T)
