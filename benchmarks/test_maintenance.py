"""`update` against retraining on Grocery, and `audit` against cleanlab on CUB."""

import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import list_files, run_cli, write_table

import cfbcnn_timm
from cfbcnn_timm.data import sources
from cfbcnn_timm.runtime.hashing import compute_hash


def test_update(request, benchmark, report_metrics, grocery_directory, train_options, tmp_path):
    """Add 10 random classes to the other 71."""
    grocery = sources.read_dataset(grocery_directory)
    is_new = np.random.default_rng(0).permutation(len(grocery.hierarchy.fine)) < 10
    pool = grocery.train + grocery.val
    files, splits = list_files(pool), np.repeat(["train", "val"], [len(grocery.train), len(grocery.val)])
    old, new, both = (
        write_table(tmp_path / f"{index}.csv", files[mask], pool.labels[mask], grocery.hierarchy, splits[mask])
        for index, mask in enumerate([~is_new[pool.labels], is_new[pool.labels], pool.labels >= 0])
    )
    trained = Path(request.config.getoption("--reuse") or tmp_path)
    directories, is_reused = (
        {"updated": tmp_path / "updated", "retrained": trained / "retrained"},
        (trained / "retrained").exists(),
    )
    run_cli("train", old, "--out", trained / "old", *train_options)
    retraining = run_cli("train", both, "--out", directories["retrained"], *train_options)
    run = benchmark.pedantic(run_cli, ("update", trained / "old", new, "--out", directories["updated"]))
    if not is_reused:
        report_metrics(retraining=retraining.duration_seconds / run.duration_seconds)
    expected, accuracies = np.array(grocery.hierarchy.fine)[grocery.test.labels], {}
    for name, directory in directories.items():
        predictions = cfbcnn_timm.predict(directory, list_files(grocery.test))
        is_correct = np.array([prediction.fine for prediction in predictions]) == expected
        accuracies[f"{name}_old"] = 100 * is_correct[~is_new[grocery.test.labels]].mean()
        accuracies[f"{name}_new"] = 100 * is_correct[is_new[grocery.test.labels]].mean()
    report_metrics(new_test_images=int(is_new[grocery.test.labels].sum()), **accuracies)
    assert min(accuracies["updated_old"], accuracies["updated_new"]) > 50


def swap_siblings(labels, parents, fraction):
    """Give a random `fraction` of the images the label of another class of their coarse class."""
    random, swapped = np.random.default_rng(0), labels.copy()
    candidates = np.flatnonzero(np.bincount(parents)[parents[labels]] > 1)
    for index in random.choice(candidates, round(fraction * len(labels)), replace=False):
        siblings = np.flatnonzero(parents == parents[labels[index]])
        swapped[index] = random.choice(siblings[siblings != labels[index]])
    return swapped


def test_audit(request, benchmark, report_metrics, cub, tmp_path, monkeypatch):
    """Each precision is the percentage of swapped labels among as many top-ranked images as were swapped."""
    rank = pytest.importorskip("cleanlab.rank")
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    labels, files = swap_siblings(cub.train.labels, cub.hierarchy.parents, 0.05), list_files(cub.train)
    is_swapped, module, captured = labels != cub.train.labels, import_module("cfbcnn_timm.training.audit"), {}
    compute_features = module.compute_features

    def capture_features(arguments, images, indices, context):
        start_time = time.perf_counter()
        path = Path(request.config.getoption("--reuse") or tmp_path, f"{compute_hash(arguments, indices)}.npy")
        benchmark.extra_info["is_reused"] = path.exists()
        if not path.exists():
            np.save(path, compute_features(arguments, images, indices, context))
        captured.update(features=torch.from_numpy(np.load(path)), indices=indices)
        captured["seconds"] = time.perf_counter() - start_time
        return captured["features"]

    monkeypatch.setattr(module, "compute_features", capture_features)
    table = benchmark.pedantic(
        cfbcnn_timm.audit, (write_table(tmp_path / "swapped.csv", files, labels, cub.hierarchy),)
    )
    count = int(is_swapped.sum())
    precisions = {"precision": 100 * table.path[:count].isin(files[is_swapped]).mean()}

    start_time, indices = time.perf_counter(), captured["indices"]
    classifier = LogisticRegression(alpha=0.01)  # the features have unit length, for which the default underfits
    probabilities = cross_val_predict(classifier, captured["features"].numpy(), labels[indices], method="predict_proba")
    for method in ("self_confidence", "normalized_margin"):
        order = rank.get_label_quality_scores(labels[indices], probabilities, method=method).argsort()
        precisions[f"cleanlab_{method}"] = 100 * is_swapped[indices[order[:count]]].mean()
    seconds = {"features_s": captured["seconds"], "cleanlab_s": time.perf_counter() - start_time}
    report_metrics(swapped=count, total_s=benchmark.stats.stats.median, **seconds, **precisions)
    assert precisions["precision"] > 50
