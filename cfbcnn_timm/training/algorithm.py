"""Algorithm 1 of the paper, and the linear and bilinear models that it is compared with."""

import copy
from functools import cache
from itertools import chain

import numpy as np
import timm
import torch

from ..data.hierarchy import Hierarchy, get_level_names
from ..models.join import join
from ..models.network import TRAINING_HASH_LENGTH, Network
from ..models.registry import validate_image_size
from ..models.streams import build_stream, get_backbone_cfg
from ..runtime.hashing import derive_seed, hash_weights
from .config import ModelSpec, TrainingConfig
from .progress import estimate_work
from .recipes import HeadFit, Recipe, Steps
from .trainer import Trainer, TrainingTask


def train_model(
    trainer: Trainer, hierarchy: Hierarchy, sample_indices: np.ndarray, stream_indices: np.ndarray | None = None
) -> Network:
    """Train `trainer.config.model` on the images `sample_indices`.

    If `stream_indices` is given, everything before the final retraining uses those images instead.
    """
    config, fine_level = trainer.config, np.arange(len(hierarchy.fine))
    spec, recipe = config.model, config.recipe
    is_retrained = isinstance(spec, Network) or spec.is_retrained
    indices = stream_indices if is_retrained and stream_indices is not None else sample_indices

    def train_classifier(spec: ModelSpec, level: np.ndarray, steps: Steps, name: str, replica: int = 0) -> Network:
        torch.manual_seed(derive_seed(config.seed, "start", level.tolist()))
        arguments = spec.build_arguments(recipe, config.image_size, int(level.max()) + 1, config.resize_mode)
        network = timm.create_model(pretrained=recipe.pretrained, **arguments)
        return trainer.train_network(TrainingTask(network, level, indices, steps, name, replica_index=replica))

    if isinstance(spec, Network):
        network = copy.deepcopy(spec)
        torch.manual_seed(derive_seed(config.seed, "classifier"))
        network.reset_classifier(len(fine_level))
    elif spec.kind == "linear":
        network = train_classifier(spec, fine_level, recipe.linear, "fine classifier")
    elif spec.kind in ("bcnn", "control_bcnn"):
        network = train_classifier(spec, fine_level, recipe.bilinear, "B-CNN")
    else:
        # Train a linear classifier on each level of labels, from the coarsest to the finest.
        streams = [train_classifier(*plan) for plan in _plan_streams(spec, trainer, hierarchy)]
        # Strip their heads, and join them by bilinear pooling under a new head.
        torch.manual_seed(derive_seed(config.seed, "joint head"))
        network = join(*streams, **spec.build_arguments(recipe, config.image_size, len(fine_level), config.resize_mode))
        del streams
    if is_retrained:
        # Train the joined network on the fine labels.
        trainer.train_network(
            TrainingTask(network, fine_level, sample_indices, recipe.joint, "CF-BCNN", is_joined=True)
        )
    network.hierarchy = hierarchy.to_dict()
    network.training_hashes |= {trainer.images.content_hashes[i][:TRAINING_HASH_LENGTH] for i in sample_indices}
    return network


def plan_work(config: TrainingConfig, *, has_holdout: bool = False) -> list[float]:
    """Return the relative cost of each step of `train_model`. With `has_holdout`, it is called a second time."""
    spec, recipe = config.model, config.recipe
    count = len(spec.backbones)
    tasks = [(config.final_steps, count)]  # each with its stream count
    if isinstance(spec, ModelSpec) and spec.kind == "control_bcnn":
        tasks.insert(0, (recipe.bilinear, count))
    elif isinstance(spec, ModelSpec) and spec.is_retrained:
        tasks[:0] = [(_get_stream_steps(recipe, is_coarse=index < count - 1), 1) for index in range(count)]
    work = [[estimate_work(step, config, stream_count) for step in steps] for steps, stream_count in tasks]
    if has_holdout:  # a task that only fits a head finds its descriptors cached
        is_cached = all(isinstance(step, HeadFit) for step in tasks[-1][0])
        work.append([0.0 if is_cached else value for value in work[-1]])
    return list(chain.from_iterable(work))


def _get_stream_steps(recipe: Recipe, *, is_coarse: bool) -> Steps:
    steps = (is_coarse and recipe.coarse) or recipe.linear
    while steps and isinstance(steps[-1], HeadFit):  # `join` discards the head
        steps = steps[:-1]
    return steps


def _plan_streams(
    spec: ModelSpec, trainer: Trainer, hierarchy: Hierarchy
) -> list[tuple[ModelSpec, np.ndarray, Steps, str, int]]:
    """Return each stream's classifier, labels, steps, name and replica index. The controls differ here."""
    recipe, count = trainer.config.recipe, len(spec.backbones)
    levels = hierarchy.get_levels(count) if spec.needs_hierarchy else hierarchy.get_levels(1) * count
    plans = []
    for index, (backbone, level, name) in enumerate(zip(spec.backbones, levels, get_level_names(count), strict=True)):
        is_coarse = index < count - 1
        if is_coarse and spec.kind == "control_shuffled":
            level = np.random.default_rng(derive_seed(trainer.config.seed, "shuffled groups")).permutation(level)
        steps = _get_stream_steps(recipe, is_coarse=is_coarse)
        replica_index = count - 1 - index if spec.kind == "control_fine" else 0
        description = "another fine classifier" if replica_index else f"{name} classifier"
        plans.append((ModelSpec("linear", (backbone,), **spec.flag_values), level, steps, description, replica_index))
    return plans


@cache
def hash_pretrained_weights(backbone: str) -> str:
    """Hash the weights that a stream of `backbone` starts from."""
    size = validate_image_size(get_backbone_cfg(backbone).input_size[1:])
    return hash_weights(torch.nn.Sequential(*build_stream(backbone, size, pretrained=True, in_chans=3).stages))
