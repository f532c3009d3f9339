"""Computes a trained network's class statistics."""

import numpy as np
import torch

from ..models.class_statistics import ClassStatistics
from ..models.network import Network
from ..runtime.batching import split_into_batches
from ..runtime.devices import configure_backends
from .recipes import HeadFit, Steps
from .ridge import compute_part_variances
from .trainer import Trainer


def get_part_sizes(network: Network) -> list[int]:
    """Return the lengths of the parts of the classifier's input."""
    return [network.head_hidden_size] if network.head.hidden else network.descriptor.part_sizes


@torch.no_grad()
def compute_class_statistics(
    trainer: Trainer, network: Network, sample_indices: np.ndarray, steps: Steps
) -> ClassStatistics:
    """Average the unaugmented images `sample_indices`. If `steps` ended in a head fit, their descriptors are cached."""
    labels = trainer.images.split.labels
    fit = steps[-1] if steps and isinstance(steps[-1], HeadFit) else HeadFit()
    network.to(trainer.context.device).eval()
    with configure_backends():
        descriptors = trainer.compute_descriptors(network, trainer.count_uncached_stages(steps), fit.views)[0]
        sums = torch.zeros(int(labels.max()) + 1, network.head_hidden_size)
        square_sum = torch.zeros(network.head_hidden_size)
        for indices in split_into_batches(sample_indices, 256):
            x = network.head(descriptors.get_batch(indices).float(), pre_logits=True).cpu()
            sums.index_add_(0, torch.from_numpy(labels[indices]), x)
            square_sum += x.square().sum(0)
    counts, total_count = np.bincount(labels[sample_indices], minlength=len(sums)), len(sample_indices)
    variances = compute_part_variances(sums.sum(0) / total_count, square_sum / total_count, get_part_sizes(network))
    means = sums.div_(torch.from_numpy(counts).clamp_min(1)[:, None]).half()
    return ClassStatistics(means, counts.tolist(), variances, fit.ridge, network.hash_feature_layers())
