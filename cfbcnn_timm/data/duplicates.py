"""Finds copies of images: identical, or flipped, rotated, cropped, resized, re-encoded or recolored.

An inverted-file index of low-frequency descriptors proposes pairs, and `registration` verifies them. Nothing depends on
the model or its image size, so all models are scored on the same images.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..kernels.onednn import multiply_matrices
from ..runtime.batching import split_into_batches
from .registration import THUMBNAIL_SIZE, compute_match_scores, warp_images
from .splits import group_indices_by_label

FREQUENCY_COUNT = 7  # per axis of the discrete cosine transform
PROBE_COUNT = 6  # index cells that each query searches
MAX_EXHAUSTIVE_COUNT = 500  # up to this many images, every cell is searched
CANDIDATE_COUNT = 3  # per image
MIN_CANDIDATE_SIMILARITY = 0.7
MAX_MISMATCH = 0.4  # of a copy, as 1 - match score. Unrelated natural images are above 0.7
BASELINE_PAIR_COUNT = 256


def _create_transform(scale: float, x: float = 0, y: float = 0, degrees: float = 0, flip: int = 1) -> list[list[float]]:
    cos, sin = scale * math.cos(math.radians(degrees)), scale * math.sin(math.radians(degrees))
    return [[flip * cos, -sin, x], [flip * sin, cos, y], [0, 0, 1]]


# Each image is queried by its center in all eight orientations, and indexed by crops at several scales and offsets.
QUERY_TRANSFORMS = torch.tensor(
    [_create_transform(0.8, degrees=degrees, flip=flip) for degrees in (0, 90, 180, 270) for flip in (1, -1)]
)
INDEX_TRANSFORMS = torch.tensor(
    [
        *(
            _create_transform(scale, x * offset, y * offset)
            for scale, offset in ((0.8, 0.13), (0.67, 0.15), (0.55, 0.22))
            for x in (-1, 0, 1)
            for y in (-1, 0, 1)
        ),
        *(_create_transform(0.8, degrees=degrees) for degrees in (-11, 11)),
    ]
)


def compute_descriptors(thumbnails: Tensor, transforms: Tensor) -> Tensor:
    """Return unit vectors (images, transforms, 48): each crop's lowest frequencies, weighted to similar variance."""
    size, frequencies = THUMBNAIL_SIZE // 2, torch.arange(FREQUENCY_COUNT)
    cosines = torch.cos(math.pi * frequencies[:, None] * (torch.arange(size) + 0.5) / size)
    weights = (frequencies[:, None] ** 2 + frequencies**2).flatten() ** 0.35
    basis = (torch.kron(cosines, cosines) * weights[:, None])[1:]
    impulses = torch.eye(size * size).view(1, -1, size, size)  # cropping is linear, so it is part of one matrix
    projection = torch.cat([warp_images(impulses, t[None], size).flatten(2)[0] @ basis.T for t in transforms], 1)
    batches = (F.avg_pool2d(batch[:, None].float(), 2).flatten(1) for batch in thumbnails.split(1024))
    descriptors = (multiply_matrices(x - x.mean(1, keepdim=True), projection) for x in batches)
    return torch.cat([F.normalize(x.unflatten(1, (len(transforms), -1)), dim=2) for x in descriptors])


def search_index(queries: Tensor, entries: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Search descriptors (images, transforms, width) for the best entry of another image in each probed cell.

    Returns its similarity and its flat index, each (images, query transforms * PROBE_COUNT).
    """
    image_count, query_count, entry_count = len(queries), queries.shape[1], entries.shape[1]
    queries, entries = queries.flatten(0, 1), entries.flatten(0, 1)
    cell_count = round(1.5 * math.sqrt(len(entries))) if image_count > MAX_EXHAUSTIVE_COUNT else PROBE_COUNT
    centroids = entries[torch.from_numpy(np.random.default_rng(0).permutation(len(entries))[:cell_count])].T
    entry_cells = np.concatenate([multiply_matrices(x, centroids).numpy().argmax(1) for x in entries.split(512)])
    nearest_cells = [multiply_matrices(x, centroids).topk(PROBE_COUNT).indices for x in queries.split(512)]
    probe_cells = torch.cat(nearest_cells).flatten().numpy()
    cells = {entry_cells[rows[0]]: rows for rows in group_indices_by_label(entry_cells)}
    similarities, matches = np.zeros(len(probe_cells), dtype=np.float32), np.zeros_like(probe_cells)
    for cell_probes in group_indices_by_label(probe_cells):
        if (rows := cells.get(probe_cells[cell_probes[0]])) is None:
            continue
        cell_entries, owners = entries[torch.from_numpy(rows)].T, (rows // entry_count).astype(np.int32)
        for probes in split_into_batches(cell_probes, max(1, 2**20 // len(rows))):
            products = (queries[torch.from_numpy(probes // PROBE_COUNT)] @ cell_entries).numpy()
            products[(probes // (PROBE_COUNT * query_count)).astype(np.int32)[:, None] == owners] = 0
            best = products.argmax(1)
            similarities[probes], matches[probes] = products[np.arange(len(probes)), best], rows[best]
    return similarities.reshape(image_count, -1), matches.reshape(image_count, -1)


def find_candidates(thumbnails: Tensor) -> tuple[Tensor, Tensor]:
    """Return pairs of image indices (pairs, 2), and the transforms from the first's coordinates to the second's."""
    descriptors = (compute_descriptors(thumbnails, transforms) for transforms in (QUERY_TRANSFORMS, INDEX_TRANSFORMS))
    similarities, matches = map(torch.from_numpy, search_index(*descriptors))
    entry_count, pairs, transforms = len(INDEX_TRANSFORMS), [], []
    for _ in range(CANDIDATE_COUNT):
        similarity, probes = similarities.max(1)
        match = matches.gather(1, probes[:, None])
        similarities[matches // entry_count == match // entry_count] = 0
        (images,) = (similarity >= MIN_CANDIDATE_SIMILARITY).nonzero(as_tuple=True)
        pairs.append(torch.stack([images, match[images, 0] // entry_count], 1))
        query_transforms = QUERY_TRANSFORMS.inverse()[probes[images] // PROBE_COUNT]
        transforms.append(INDEX_TRANSFORMS[match[images, 0] % entry_count] @ query_transforms)
    return torch.cat(pairs), torch.cat(transforms)


def score_pairs(thumbnails: Tensor, pairs: Tensor, transforms: Tensor) -> Tensor:
    batches = zip(pairs.split(256), transforms.split(256), strict=True)
    scores = [compute_match_scores(thumbnails[p[:, 0]], thumbnails[p[:, 1]], t) for p, t in batches if len(p)]
    return torch.cat([torch.empty(0), *scores])


def estimate_threshold(thumbnails: Tensor, labels: np.ndarray) -> float:
    """Return the minimum score of a copy. It is higher if random images of different classes resemble each other."""
    pairs = np.random.default_rng(0).integers(len(labels), size=(BASELINE_PAIR_COUNT, 2))
    pair_labels = labels[pairs]
    pairs = pairs[pair_labels[:, 0] != pair_labels[:, 1]]
    scores = score_pairs(thumbnails, torch.from_numpy(pairs), torch.eye(3).expand(len(pairs), 3, 3))
    baseline = max(0, scores.quantile(0.8).item()) if len(scores) else 0
    return 1 - MAX_MISMATCH * (1 - baseline) ** 3


def group_duplicates(thumbnails: Tensor, content_hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a group number for each uint8 grayscale thumbnail. Copies of one image are in one group."""
    _, unique_indices, inverse = np.unique(content_hashes, return_index=True, return_inverse=True)
    thumbnails = thumbnails[torch.from_numpy(unique_indices)]
    pairs, transforms = find_candidates(thumbnails)
    is_copy = score_pairs(thumbnails, pairs, transforms) >= estimate_threshold(thumbnails, labels[unique_indices])
    return connect_pairs(pairs[is_copy].numpy(), len(thumbnails))[inverse]


def connect_pairs(pairs: np.ndarray, count: int) -> np.ndarray:
    """Return the connected component of each of `count` nodes, given the edges `pairs` (edges, 2)."""
    return connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count)), directed=False)[1]
