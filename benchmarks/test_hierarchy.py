"""Uses of the coarse labels in a closed-form head on frozen features. Only CUB's training images are read."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cfbcnn_timm.data.splits import sample_per_class, sample_test_mask
from cfbcnn_timm.data.tensor_store import DeviceTensorStore
from cfbcnn_timm.harness.bootstrap import bootstrap_paired_difference
from cfbcnn_timm.inference.metrics import classify_outcomes, fit_temperature
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.runtime.hashing import compute_hash
from cfbcnn_timm.training.audit import DEFAULT_AUDIT_MODEL, compute_features
from cfbcnn_timm.training.config import ModelSpec
from cfbcnn_timm.training.recipes import FROZEN
from cfbcnn_timm.training.ridge import solve_ridge

SEEDS = (0, 1, 2)
COARSE_WEIGHT = 0.5  # of a coarse class's score, in the scores of its fine classes
(FIT,) = FROZEN.joint


@pytest.fixture(scope="module")
def features(request, cub, tmp_path_factory):
    arguments, indices = (
        ModelSpec.parse_name(DEFAULT_AUDIT_MODEL).build_arguments(FROZEN, (224, 224), 0),
        np.arange(len(cub.train)),
    )
    path = Path(
        request.config.getoption("--reuse") or tmp_path_factory.mktemp("cub"), f"{compute_hash(arguments, indices)}.npy"
    )
    if not path.exists():
        np.save(path, compute_features(arguments, cub.train, indices, DistributedContext()))
    return torch.from_numpy(np.load(path))


class Experiment:
    """One seed's split: 30% of each class is scored, and `per_class` of the other images have fine labels."""

    def __init__(self, features, cub, seed, per_class):
        self.features, self.labels, self.parents = features, cub.train.labels, cub.hierarchy.parents
        is_scored = sample_test_mask(self.labels, seed)
        self.scored, self.train = np.flatnonzero(is_scored), np.flatnonzero(~is_scored)
        self.labeled = self.train[sample_per_class(self.labels[self.train], per_class, seed)]
        self.fine_scores = self.fit_scores(self.labeled, self.labels)

    def fit_scores(self, indices, labels):
        """Return every image's scores from a head that is fitted on `indices`."""
        context, weights = DistributedContext(), np.ones(len(indices))
        store = DeviceTensorStore(self.features[indices].to(context.device))
        weight, bias = solve_ridge(store, labels[indices], int(labels.max()) + 1, weights, FIT.ridge, context)
        return self.features @ weight.cpu() + bias.cpu()

    def add_coarse_head(self, indices):
        coarse_scores = self.fit_scores(indices, self.parents[self.labels])
        return self.fine_scores + COARSE_WEIGHT * coarse_scores[:, self.parents]

    def refit_on_predicted_labels(self, *, within_coarse_class):
        scores = self.fine_scores
        if within_coarse_class:
            scores = scores.masked_fill(torch.from_numpy(self.parents != self.parents[self.labels, None]), -torch.inf)
        labels = scores.argmax(1).numpy()
        labels[self.labeled] = self.labels[self.labeled]
        return self.fit_scores(self.train, labels)

    def minimize_tree_distance(self):
        """Prefer the class of least expected distance: 1 to a sibling, and 2 to any other class."""
        logits = FIT.gain * self.fine_scores
        probabilities = (logits / fit_temperature(logits[self.scored], self.labels[self.scored])).softmax(1)
        return probabilities + (probabilities @ F.one_hot(torch.from_numpy(self.parents)).float())[:, self.parents]

    def encode_outcomes(self, scores):
        return " ".join(
            classify_outcomes(scores[self.scored].argmax(1).numpy(), self.labels[self.scored], self.parents)
        )


METHODS = {
    "coarse head": lambda run: run.add_coarse_head(run.labeled),
    "least tree distance": Experiment.minimize_tree_distance,
}
COARSE_ONLY_METHODS = {
    "coarse head on all images": lambda run: run.add_coarse_head(run.train),
    "predicted labels": partial(Experiment.refit_on_predicted_labels, within_coarse_class=False),
    "predicted labels within the coarse class": partial(Experiment.refit_on_predicted_labels, within_coarse_class=True),
}


@pytest.mark.parametrize(
    ("per_class", "methods"), [(4, METHODS | COARSE_ONLY_METHODS), (21, METHODS)], ids=["4", "all"]
)
def test_coarse_labels(benchmark, report_metrics, features, cub, per_class, methods):
    """Each difference is the method's rate minus that of the fine labels alone, with a 95% interval."""
    runs = benchmark.pedantic(lambda: {seed: Experiment(features, cub, seed, per_class) for seed in SEEDS})
    baseline = {seed: run.encode_outcomes(run.fine_scores) for seed, run in runs.items()}
    letters = "".join(baseline.values()).replace(" ", "")
    report_metrics(top1=100 * letters.count("r") / len(letters), coarse_errors=100 * letters.count("x") / len(letters))
    for name, compute_scores in methods.items():
        outcomes = {seed: run.encode_outcomes(compute_scores(run)) for seed, run in runs.items()}
        for rate, letter in (("top1", "r"), ("coarse_errors", "x")):
            interval = bootstrap_paired_difference(outcomes, baseline, letter)
            report_metrics(**{f"{name}: {rate} {key}": value for key, value in interval._asdict().items()})
    assert letters.count("r") > len(letters) / 2
