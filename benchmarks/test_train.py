"""`cfbcnn train` on Grocery: against plain fine-tuning, on ten times the images, and the honesty of its holdout."""

import json
import random
import shutil

from commands import evaluate_model, run_cli, run_script


def test_default_against_a_single_stream(benchmark, report_metrics, grocery_directory, tmp_path):
    run = benchmark.pedantic(run_cli, ("train", grocery_directory, "--out", tmp_path))
    scores = evaluate_model(tmp_path, grocery_directory)
    report_metrics(seconds=run.duration_seconds, peak_gib=run.peak_gib, **scores)
    epochs, accuracy = map(
        float, run_script("plain.py", "fine_tune_convnext", grocery_directory, run.duration_seconds).stdout.split()
    )
    report_metrics(plain_epochs=epochs, plain_accuracy=accuracy)
    assert scores["Fine accuracy"] > accuracy - 1


def test_ten_times_the_images(benchmark, report_metrics, grocery_directory, tmp_path):
    def train_copies(copy_count):
        data = tmp_path / f"data{copy_count}"
        shutil.copytree(grocery_directory / "val", data / "val", copy_function=shutil.copyfile)
        for file in (grocery_directory / "train").rglob("*.jpg"):
            directory = data / file.parent.relative_to(grocery_directory)
            directory.mkdir(parents=True, exist_ok=True)
            for copy in range(copy_count):
                (directory / f"{copy}{file.name}").symlink_to(file.resolve())
        options = ("--recipe", "deep", "--image-size", 64, "--epochs", 1)
        run = run_cli("train", data, "--out", tmp_path / f"model{copy_count}", *options)
        report_metrics(
            images=2640 * copy_count, ms_per_image=run.duration_seconds / copy_count / 2.64, peak_gib=run.peak_gib
        )
        return run.peak_gib

    assert benchmark.pedantic(train_copies, (10,)) < 1.5 * train_copies(1)


def test_holdouts_against_the_test_set(benchmark, report_metrics, grocery_directory, tmp_path):
    def compute_validation_accuracy(data, out):
        run_cli("train", data, "--out", out, "--model", "cfbcnn_resnet18", "--image-size", 150)
        return json.loads((out / "training.json").read_text())["validation"]["fine_top1"]

    generator, rows = random.Random(0), ["path,fine,coarse,split"]
    for line in (grocery_directory / "train.txt").read_text().splitlines():
        file, fine, coarse = line.split(", ")
        rows.append(
            f"{grocery_directory.resolve() / file},{fine},{coarse},{'val' if generator.random() < 0.2 else 'train'}"
        )
    (tmp_path / "random.csv").write_text("\n".join(rows))
    random_holdout = compute_validation_accuracy(tmp_path / "random.csv", tmp_path / "random")
    our_holdout = benchmark.pedantic(compute_validation_accuracy, (grocery_directory / "train", tmp_path / "ours"))
    official_test = evaluate_model(tmp_path / "ours", grocery_directory)["Fine accuracy"]
    report_metrics(random_holdout=random_holdout, our_holdout=our_holdout, official_test=official_test)
    assert abs(our_holdout - official_test) < abs(random_holdout - official_test)
