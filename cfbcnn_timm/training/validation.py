"""Held-out images, and the calibration that they give."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..data.hierarchy import Hierarchy
from ..data.image_store import ImageStore
from ..data.relations import ImageRelations
from ..inference.metrics import compute_metrics, fit_temperature, fit_unknown_threshold
from ..inference.predictor import Predictor
from ..models.class_statistics import compute_similarities
from ..models.network import Network
from ..runtime.distributed import DistributedContext
from .algorithm import plan_work, train_model
from .clustering import compute_backbone_means, derive_coarse_classes
from .config import ModelSpec
from .statistics import compute_class_statistics
from .trainer import Trainer


def score_images(network: Network, images: ImageStore, context: DistributedContext) -> torch.Tensor:
    """Return the logits (images, classes) of the whole network, computed from the pixels."""
    predictor = Predictor(network, device=context.device, precision=context.precision)
    return images.map_batches(predictor.compute_logits, predictor.batch_size, context)


@torch.no_grad()
def apply_temperature(network: Network, temperature: float) -> None:
    """Divide the classifier's weights by `temperature`, so that timm and ONNX give calibrated probabilities too."""
    for parameter in network.head.fc.parameters():
        parameter.div_(temperature)


def select_validation_images(trainer: Trainer, val_images: ImageStore) -> tuple[np.ndarray, ImageStore, int]:
    """Return the indices to train on, the images to validate on, and how many of `val_images` were training copies."""
    context, split, val_split = trainer.context, trainer.images.split, val_images.split
    relations, indices = ImageRelations.from_split(split + val_split, context.map_items), np.arange(len(split))
    is_copy = relations.mark_copies(len(split) + np.arange(len(val_split)), indices)
    if is_copy.any():
        context.log_info(f"not scored: {is_copy.sum():,} validation images that are copies of training images")
        val_split = val_split.select(np.flatnonzero(~is_copy))
    if not len(val_split):
        is_holdout = relations.mark_holdout(indices, fold=0)
        val_split, indices = split.select(indices[is_holdout]), indices[~is_holdout]
        context.log_info(
            f"no validation set: holding out {len(val_split)} images, with near-duplicates kept on one side"
        )
    if val_split is not val_images.split:
        val_images = ImageStore.decode_split(
            val_split, trainer.config.image_size, trainer.cache, [], val_images.resize_mode
        )
    return indices, val_images, int(is_copy.sum())


def train_final_model(trainer: Trainer, hierarchy: Hierarchy, val_images: ImageStore) -> tuple[Network, dict[str, Any]]:
    """Return the calibrated network and its entries for `training.json`. Without `val_images`, a fold is held out."""
    config, context, split = trainer.config, trainer.context, trainer.images.split
    context.log_info(f"{len(split):,} training images of {len(hierarchy.fine)} classes")
    all_indices = np.arange(len(split))
    indices, val_images, copy_count = select_validation_images(trainer, val_images)
    needs_groups = isinstance(config.model, ModelSpec) and config.model.needs_hierarchy and hierarchy.is_flat
    if needs_groups and config.recipe.trains_coarse_streams:
        means = compute_backbone_means(trainer, config.model.backbones[-2], indices)
        hierarchy = derive_coarse_classes(hierarchy, means, context)

    trainer.progress.start_plan(plan_work(config, has_holdout=len(indices) < len(split)))
    network = train_model(trainer, hierarchy, indices)
    statistics = compute_class_statistics(trainer, network, indices, config.final_steps)
    training_hierarchy = hierarchy
    if needs_groups and not config.recipe.trains_coarse_streams:  # only predictions use them, so they cost no pass
        hierarchy = derive_coarse_classes(hierarchy, statistics.compute_class_embeddings(), context)
    temperature, threshold, validation = 1.0, None, None
    if len(labels := val_images.split.labels):
        predictor = Predictor(network, device=context.device, precision=context.precision)
        outputs = val_images.map_batches(
            lambda x: torch.cat(predictor.compute_outputs(x), 1), predictor.batch_size, context
        )
        logits, embeddings = outputs.tensor_split([network.num_classes], dim=1)
        del predictor
        temperature = fit_temperature(logits, labels)
        threshold = fit_unknown_threshold(compute_similarities(embeddings, statistics.compute_class_embeddings()))
        validation = {"images": len(labels), **compute_metrics(logits / temperature, labels, hierarchy.parents)}
        context.log_info("validation on {images} images: fine {fine_top1}%, coarse {coarse_top1}%".format(**validation))
    else:
        context.log_info(
            "too few distinct images to validate on: accuracy is unknown and confidences are not calibrated"
        )
    if len(indices) < len(split):  # the streams load from their checkpoints, and only the last step is repeated
        del network, statistics
        network = train_model(trainer, training_hierarchy, all_indices, stream_indices=indices)
        statistics = compute_class_statistics(trainer, network, all_indices, config.final_steps)
    apply_temperature(network, temperature)
    network.hierarchy, network.class_statistics = hierarchy.to_dict(), replace(statistics, unknown_threshold=threshold)
    counts = {"train_images": len(split), "held_out": len(split) - len(indices), "duplicate_images": copy_count}
    return network, {**counts, "validation": validation, "temperature": temperature}
