"""Algorithm 1, from JPEGs to validation scores, against the plain loop. Each side runs once, in its own process."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run_cli, run_script

# The best of 1e-4, 3e-4 and 1e-3 for one epoch of `train_all_layers` on linear_resnet50.
BEST_LR = 3e-4
MAX_EPOCHS = 3


def write_table(grocery_directory, path, select_split):
    """Write the images of Grocery's lists for which `select_split(list name, fine id, line index)` gives a split."""
    rows = ["path,fine,coarse,split"]
    for name in ("train", "val"):
        for index, line in enumerate((grocery_directory / f"{name}.txt").read_text().splitlines()):
            image_path, fine, coarse = line.split(", ")
            if split := select_split(name, int(fine), index):
                rows.append(f"{grocery_directory.resolve() / image_path},fine {fine},coarse {coarse},{split}")
    path.write_text("\n".join(rows))
    return path


def train_table_one(table_path, epoch_count):
    """Do what `cfbcnn bench` does, except for profiling and saving the models, which the plain loop omits."""
    from cfbcnn_timm.data import sources
    from cfbcnn_timm.data.dataset import LabeledDataset
    from cfbcnn_timm.data.image_store import decode_dataset
    from cfbcnn_timm.data.tensor_cache import TensorCache
    from cfbcnn_timm.harness.options import BenchmarkConfig
    from cfbcnn_timm.runtime.distributed import DistributedContext
    from cfbcnn_timm.training.algorithm import train_model
    from cfbcnn_timm.training.trainer import Trainer
    from cfbcnn_timm.training.validation import score_images

    options, context = BenchmarkConfig(recipe="paper", epochs=int(epoch_count)), DistributedContext()
    dataset, accuracies = LabeledDataset.from_manifest(sources.read_manifest(table_path)), {}
    with tempfile.TemporaryDirectory() as directory:
        cache = TensorCache(Path(directory), context)
        train, val, _ = decode_dataset(dataset, (options.image_size, options.image_size), cache)
        for backbone in ("vgg16", "resnet50", "inception_v3"):
            with cache.create_scope(backbone, context) as scope:
                for name in filter(lambda name: name.endswith(backbone), options.only):
                    with Trainer(options.create_training_config(name, 0), train, scope, Path(directory)) as trainer:
                        network = train_model(trainer, dataset.hierarchy, np.arange(len(dataset.train)))
                        predictions = score_images(network, val, context).argmax(1).numpy()
                    accuracies[name] = 100 * np.mean(predictions == dataset.val.labels)
    return accuracies


def test_paper_recipe(compare_timings, report_metrics, grocery_directory, tmp_path, request):
    def select_subset(name, fine, index):
        """Every third image of four classes, in three coarse classes. Their other images are scored."""
        return name == "train" and fine in (0, 1, 5, 6) and ("val" if index % 3 else "train")

    select_split, epoch_count = (lambda name, *_: name, 40) if torch.cuda.is_available() else (select_subset, 4)
    arguments = (
        write_table(grocery_directory, tmp_path / "data.csv", select_split),
        request.config.getoption("--paper-epochs") or epoch_count,
    )
    accuracies = {}
    compare_timings(
        lambda: accuracies.update(ours=json.loads(run_script("test_algorithm.py", *arguments).stdout)),
        plain=lambda: accuracies.update(
            plain=json.loads(run_script("plain_algorithm.py", "train_table_one", *arguments).stdout)
        ),
        rounds=1,
        warmup_rounds=0,
    )
    for side, values in accuracies.items():
        report_metrics(
            **{f"{side}_mean": statistics.mean(values.values())},
            **{f"{side}_{name}": values[name] for name in sorted(values)},
        )
    assert statistics.mean(accuracies["ours"].values()) == pytest.approx(
        statistics.mean(accuracies["plain"].values()), abs=4
    )


def test_time_to_accuracy_of_quick(benchmark, report_metrics, grocery_directory, tmp_path):
    """The plain loop gets one more epoch per stage until it reaches our accuracy, or else `MAX_EPOCHS`."""
    options = ("--out", tmp_path / "model", "--model", "cfbcnn_resnet50", "--recipe", "quick", "--image-size", 150)
    table_path = write_table(grocery_directory, tmp_path / "data.csv", lambda name, *_: name)
    ours = benchmark.pedantic(run_cli, ("train", table_path, *options))
    our_accuracy = json.loads((tmp_path / "model" / "training.json").read_text())["validation"]["fine_top1"]
    report_metrics(seconds=ours.duration_seconds, validation=our_accuracy)
    for epoch_count in range(1, MAX_EPOCHS + 1):
        plain = run_script(
            "plain_algorithm.py", "train_all_layers", table_path, "cfbcnn_resnet50", epoch_count, BEST_LR
        )
        accuracy = round(float(plain.stdout), 2)
        report_metrics(
            plain_epochs=epoch_count, validation=accuracy, speedup=plain.duration_seconds / ours.duration_seconds
        )
        if accuracy >= our_accuracy:
            break
    assert accuracy < our_accuracy + 3  # so that the speedup is not bought with accuracy


if __name__ == "__main__":
    print(json.dumps(train_table_one(*sys.argv[1:])))
