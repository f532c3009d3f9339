"""The training, validation and test images of each seed of a benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.dataset import LabeledDataset
from ..data.hierarchy import Hierarchy
from ..data.image_store import ImageStore, decode_dataset
from ..data.relations import ImageRelations
from ..data.splits import sample_per_class, sample_test_mask
from ..data.tensor_cache import TensorCache
from ..runtime.errors import UserError, raise_validation_errors
from ..runtime.hashing import compute_hash


@dataclass(frozen=True)
class BenchmarkData:
    """One seed's images. The scored split is `test` or, for a fold, `val`."""

    name: str
    hierarchy: Hierarchy
    train: ImageStore
    val: ImageStore
    test: ImageStore
    scored_groups: np.ndarray  # of near-duplicates in the scored split
    duplicate_count: int  # copies of training images that the scored split had
    dataset_hash: str  # equal for all seeds


def split_dataset(
    dataset: LabeledDataset,
    split_name: str,
    seeds: Sequence[int],
    per_class: int | None,
    size: tuple[int, int],
    resize_mode: str,
    cache: TensorCache,
) -> dict[int, BenchmarkData]:
    """Copies of training images are not scored, except in a named dataset, whose results are compared with papers."""
    is_fold, context = split_name.startswith("fold"), cache.context
    if is_fold:  # folds are for tuning, so no test image is read
        dataset = replace(dataset, test=dataset.test.select(np.arange(0)))
    pool, errors = dataset.train + dataset.val + dataset.test, list(dataset.errors)
    relations = ImageRelations.from_split(pool, context.map_items, errors)
    raise_validation_errors(sorted(set(context.all_gather(errors))))
    official = np.split(np.arange(len(pool)), np.cumsum([len(dataset.train), len(dataset.val)]))
    dataset_hash = compute_hash(relations.content_hashes.tolist(), pool.labels, official, dataset.hierarchy)

    def split_for_seed(seed: int) -> BenchmarkData:
        train, val, test = official
        if split_name == "paper":
            indices = np.concatenate([train, test])
            is_test = sample_test_mask(pool.labels[indices], seed)
            train, test = indices[~is_test], indices[is_test]
        elif is_fold:
            is_holdout = relations.mark_holdout(train, int(split_name.removeprefix("fold")))
            train, val = train[~is_holdout], np.concatenate([val, train[is_holdout]])
        duplicate_count = int(relations.mark_copies(val if is_fold else test, train).sum())
        if not dataset.is_named:
            val, test = (indices[~relations.mark_copies(indices, train)] for indices in (val, test))
        if duplicate_count:
            treatment = "scored, as in published results" if dataset.is_named else "not scored"
            context.log_info(f"seed {seed}: {duplicate_count:,} copies of training images are {treatment}")
        if not len(scored := val if is_fold else test):
            raise UserError(f"{dataset.name} has no images to score for --split {split_name}, besides training copies")
        if per_class:
            train = train[sample_per_class(pool.labels[train], per_class, seed)]
        splits = replace(dataset, train=pool.select(train), val=pool.select(val), test=pool.select(test))
        train_images, val_images, test_images = decode_dataset(splits, size, cache, resize_mode)
        groups = relations.group_images(scored)
        return BenchmarkData(
            dataset.name,
            dataset.hierarchy,
            train_images,
            val_images,
            test_images,
            groups,
            duplicate_count,
            dataset_hash,
        )

    return {seed: split_for_seed(seed) for seed in dict.fromkeys(seeds)}
