"""Coarse classes for labels that have none."""

import math

import numpy as np
import timm
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from ..data.hierarchy import Hierarchy
from ..runtime.distributed import DistributedContext
from ..runtime.hashing import derive_seed
from .config import ModelSpec
from .statistics import compute_class_statistics
from .trainer import Trainer


def compute_backbone_means(trainer: Trainer, backbone: str, sample_indices: np.ndarray) -> Tensor:
    """Return each class's mean feature under `backbone`, before any training."""
    config = trainer.config
    spec = ModelSpec("linear", (backbone,), locator=config.locator)
    arguments = spec.build_arguments(config.recipe, config.image_size, 0)
    torch.manual_seed(derive_seed(config.seed, "groups"))
    network = timm.create_model(pretrained=config.recipe.pretrained, **arguments | {"hidden_size": 0})
    return compute_class_statistics(trainer, network, sample_indices, ()).means.float()


def derive_coarse_classes(hierarchy: Hierarchy, means: Tensor, context: DistributedContext) -> Hierarchy:
    """Cluster the classes by their `means` (classes, width), into about 2 sqrt(class count) groups."""
    group_count = max(2, min(len(means) // 2, round(2 * math.sqrt(len(means)))))
    tree = linkage(F.normalize(means - means.mean(0)).numpy(), "ward")
    groups = context.run_on_main(lambda: fcluster(tree, group_count, "maxclust"))
    context.log_info(
        f"the labels have no hierarchy, so {len(set(groups))} coarse groups were derived from the images; "
        "to change them, edit the model's hierarchy.csv and pass it as --hierarchy"
    )
    return hierarchy.regroup({name: (f"group {group}",) for name, group in zip(hierarchy.fine, groups, strict=True)})
