"""Scores a trained model on labeled images that it was not trained on."""

import operator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ..data import sources
from ..data.dataset import DatasetManifest, DatasetSplit
from ..data.relations import ImageRelations
from ..data.sources.columns import ColumnNames
from ..models.network import TRAINING_HASH_LENGTH
from ..runtime.batching import split_into_batches
from ..runtime.errors import UserError, lookup_option, raise_validation_errors
from ..runtime.validation import validate_options
from .evaluation import Evaluation
from .metrics import compute_metrics
from .predictor import Model, Predictor, compute_probabilities
from .report import write_report
from .training_summary import read_loss_curves


def evaluate(
    model: Model,
    data: Any,
    *,
    split: str | None = None,
    report: str | Path | None = None,
    image_column: str | None = None,
    fine_column: str | None = None,
    coarse_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    precision: str = "auto",
) -> Evaluation:
    """Score a model. Its training images and their copies are excluded, unless `split` is `train`.

    Args:
        model: A model directory or a network.
        data: A path, a dataset's name, or a `datasets` or torch dataset.
        split: By default `test` if `data` has it, or else `val`, or else all images.
        report: The path of an HTML report to write. The other arguments are the options of `cfbcnn evaluate`.

    Raises:
        UserError: An argument or the data is invalid, or no unseen image of a known class is left.
    """
    validate_options(report=report)
    predictor = Predictor(model, precision=precision)
    try:
        curves, notes = read_loss_curves(model), []
    except UserError as error:  # the scores do not depend on it
        curves, notes = [], [f"no training curves: {error}"]
    columns = ColumnNames(image_column, fine_column, coarse_column, split_column)
    manifest = sources.read_manifest(data, columns, encoding=encoding)
    if not manifest.splits:
        raise_validation_errors([*manifest.errors, f"{manifest.name} has no labeled images"])
    split_name = split or next((name for name in ("test", "val") if name in manifest.splits), "train")
    lookup_option("split", split_name, manifest.splits)
    images = DatasetSplit.from_manifest(manifest, split_name, predictor.hierarchy)
    if not len(images):
        raise UserError(f"none of the classes in {manifest.name} is one that the model knows")
    if split != "train":
        images = _exclude_training_images(images, split_name, manifest, predictor)

    errors, batch_logits = list(manifest.errors), []
    batches = split_into_batches(np.arange(len(images)), predictor.batch_size)
    for indices in tqdm(batches, "evaluate", leave=False, disable=None):
        pixels = images.decode_images(indices, predictor.image_size, errors, predictor.resize_mode)
        if not errors:  # after the first error, the remaining images are only checked
            batch_logits.append(predictor.compute_logits(pixels))
    raise_validation_errors(errors)
    logits = torch.cat(batch_logits)
    confidence, predictions = (values.numpy() for values in compute_probabilities(logits).max(1))
    name = manifest.name if list(manifest.splits) == ["train"] else f"{manifest.name}, {split_name} split"
    metrics = compute_metrics(logits, images.labels, predictor.hierarchy.parents)
    notes += manifest.warnings
    evaluation = Evaluation(name, metrics, predictor.hierarchy, images, predictions, confidence, notes, curves)
    if report is not None:
        write_report(evaluation, Path(report))
    return evaluation


def _exclude_training_images(
    images: DatasetSplit, split_name: str, manifest: DatasetManifest, predictor: Predictor
) -> DatasetSplit:
    """Training images are those whose hashes the model holds, and those in the training split of `manifest`."""
    training_hashes, indices = predictor.network.training_hashes, np.arange(len(images))
    splits = [images]
    if split_name != "train" and "train" in manifest.splits:
        rows, paths = manifest.splits["train"]
        splits.append(DatasetSplit(rows, predictor.hierarchy.find_labels(paths)))
    elif not training_hashes:
        manifest.warnings.append("the model does not list its training images, so any that are here were scored too")
    hashes = [value for batch in split_into_batches(indices, 128) for value in images.hash_contents(batch)]
    is_copy = np.array([value[:TRAINING_HASH_LENGTH] in training_hashes for value in hashes])
    pool = reduce(operator.add, splits)
    training_indices = np.concatenate([indices[is_copy], np.arange(len(images), len(pool))])
    if len(training_indices) and not is_copy.all():
        is_copy = ImageRelations.from_split(pool).mark_copies(indices, training_indices)
    if is_copy.all():
        raise UserError(
            f"all {len(images):,} images to score in {manifest.name} are training images or copies of them; "
            "evaluate on other images, or pass --split train for the training accuracy"
        )
    if is_copy.any():
        manifest.warnings.append(f"not scored: {is_copy.sum():,} training images or copies of them")
    return images.select(indices[~is_copy])
