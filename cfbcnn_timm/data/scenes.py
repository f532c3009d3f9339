"""Groups of images that show one scene, which must not be divided between training and validation."""

import math

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from ..runtime.batching import split_into_batches
from .duplicates import connect_pairs
from .splits import assign_folds, group_indices_by_label

BIN_COUNT = 8
# Cosine distances between color signatures. On Grocery, 90% of the training images have another shot of the same shelf
# within 0.07, and 90% of the validation images have no training image that near. The smaller values serve uniform
# data, such as products on white.
SCENE_DISTANCES = (0.1, 0.03, 0.01, 0.003, 0)
# Clustering is quadratic in the class size, so the other images of a larger class join their nearest neighbor's group.
MAX_CLUSTERED_IMAGES = 2000


def compute_color_signatures(pixels: Tensor) -> Tensor:
    """uint8 (batch, height, width, 3) -> square roots of color histograms (batch, BIN_COUNT ** 3), of unit length.

    Lighting and background persist as the camera moves, whereas a CNN's features are trained to ignore both.
    """
    stride = max(1, pixels.shape[1] // 64)
    red, green, blue = (pixels[:, ::stride, ::stride].flatten(1, 2).long() * BIN_COUNT // 256).unbind(2)
    bins = (red * BIN_COUNT + green) * BIN_COUNT + blue
    counts = torch.zeros(len(pixels), BIN_COUNT**3).scatter_add_(1, bins, torch.ones(bins.shape))
    return (counts / bins.shape[1]).sqrt()


def cluster_signatures(signatures: np.ndarray, labels: np.ndarray, duplicate_groups: np.ndarray) -> np.ndarray:
    """Return a group number for each image. Scenes are clustered within each class, and joined by duplicates."""
    trees = []
    for indices in group_indices_by_label(labels):
        sample = signatures[indices[:: math.ceil(len(indices) / MAX_CLUSTERED_IMAGES)]]
        nearest = [(signatures[batch] @ sample.T).argmax(1) for batch in split_into_batches(indices, 512)]
        tree = linkage(sample, "average", "cosine") if len(sample) > 1 else None
        trees.append((indices, np.concatenate(nearest), tree))
    for distance in SCENE_DISTANCES:
        groups = np.zeros(len(labels), dtype=np.int64)
        for indices, neighbors, tree in trees:
            groups[indices] = groups.max() + (1 if tree is None else fcluster(tree, distance, "distance")[neighbors])
        edges = np.stack([groups, duplicate_groups + groups.max() + 1], 1)
        groups = connect_pairs(edges, edges.max() + 1)[groups]
        if (assign_folds(groups, labels) >= 0).mean() >= 0.25:
            break
    return groups
