"""One rank of the runs that test_distributed.py launches: `rank_script.py SCENARIO DATA OUTPUT_DIRECTORY`."""

import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from conftest import Workbench
from safetensors.torch import save_file

import cfbcnn_cli
from cfbcnn_timm.data import tensor_cache
from cfbcnn_timm.harness import peak_memory
from cfbcnn_timm.runtime import distributed
from cfbcnn_timm.runtime.hashing import hash_weights
from cfbcnn_timm.training.features import FrozenFeatureExtractor
from cfbcnn_timm.training.recipes import ALL_STAGES, PAPER, RECIPES, SCRATCH, HeadFit, Phase, Recipe
from cfbcnn_timm.training.train_step import TrainStep
from cfbcnn_timm.training.trainer import Trainer
from cfbcnn_timm.training.validation import score_images

RANK = int(os.environ.get("RANK", "0"))
EXACT_STEPS = (HeadFit(views=2), Phase(1, 1, dropout=0, batch_size=7), Phase(1, ALL_STAGES, dropout=0, batch_size=7))
# The signed root is so steep near zero that rounding errors grow with each step, so bilinear streams take only one.
ONE_STEP = (HeadFit(), Phase(1, 1, dropout=0, batch_size=24))
EXACT = Recipe("exact", EXACT_STEPS, ONE_STEP, (HeadFit(), Phase(1, 0, dropout=0, batch_size=7)), views=2)
TRAIN_OPTIONS = ["--model", "cfbcnn_test_resnet", "--recipe", "scratch", "--epochs", "3", "--image-size", "32"]
BENCH_OPTIONS = ["--only", "linear_test_resnet", "--recipe", "scratch", "--epochs", "1", "--image-size", "32"]


def train_every_recipe(data, directory):
    """Record this rank's weights after each step, and the number of images that passed its frozen stages."""
    report = {"weights": [], "frozen_image_count": 0}
    run_step, extract = Trainer.run_recipe_step, FrozenFeatureExtractor.__call__

    def count_images(extractor, images):
        report["frozen_image_count"] += len(images)
        return extract(extractor, images)

    Trainer.run_recipe_step = lambda *args: (run_step(*args), report["weights"].append(hash_weights(args[1].network)))
    FrozenFeatureExtractor.__call__, tensor_cache.SHARD_BYTES = count_images, 2**18
    bench = Workbench(data, directory, budget_bytes=700_000)  # the pixels are resident, and the features are files
    options = {"indices": np.s_[1::2], "accumulation_steps": bench.context.world_size}
    network, bcnn = (bench.train_model(f"{kind}_resnet18", EXACT, **options) for kind in ("cfbcnn", "bcnn"))
    odd_images = replace(bench.images, split=bench.images.split.select(np.arange(35)))
    tensors = network.state_dict() | {f"{name} of B-CNN": tensor for name, tensor in bcnn.state_dict().items()}
    tensors["logits"] = score_images(network, odd_images, bench.context)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, directory / f"{RANK}.safetensors")
    FrozenFeatureExtractor.__call__ = extract
    for recipe in RECIPES.values():
        # CrossViT has parameters that its features do not use, and a batch of one leaves a rank with no image.
        name = "bcnn_crossvit_tiny_240+test_vit@attention+pooled" if recipe is SCRATCH else "cfbcnn_test_resnet"
        short_recipe = replace(recipe.with_epochs(1), pretrained=False, tuning_size=min(recipe.tuning_size, 32))
        bench.train_model(name, short_recipe, indices=np.s_[1 : 2 if recipe is PAPER else 10 : 2])
    (directory / f"{RANK}.json").write_text(json.dumps(report | {"world_size": bench.context.world_size}))


def run_training(data, directory):
    """Report each check of a missing path by a rank other than 0. NFS would keep hiding that path from it."""
    exists = Path.exists

    def report_failed_lookup(path):
        if RANK and path.is_relative_to(directory) and ".cfbcnn-draft" not in path.name and not exists(path):
            print(f"failed lookup of {path}", file=sys.stderr)
        return exists(path)

    Path.exists, tensor_cache.CPU_MEMORY_BUDGET_BYTES = report_failed_lookup, 0
    cfbcnn_cli.main(["train", str(data), "--out", str(directory), *TRAIN_OPTIONS])


def kill_second_rank(data, directory):
    call = TrainStep.__call__

    def call_or_die(*args):
        if RANK == 1 and any(directory.glob(".cfbcnn-work/checkpoints/*.safetensors")):
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args)

    TrainStep.__call__ = call_or_die
    run_training(data, directory)


def use_separate_directories(data, directory):
    cfbcnn_cli.main(["train", str(data), "--out", str(directory / str(RANK)), *TRAIN_OPTIONS])


def run_benchmark_on_mixed_devices(data, directory):
    """Rank 1 runs out of memory in a DDP step on the first attempt. Its device has another name and no bf16."""
    distributed.get_device_name = lambda device: "AB"[RANK]
    distributed.resolve_precision = lambda name, device: ("bf16", "fp32")[RANK]
    peak_memory.measure_in_subprocess, call = peak_memory.measure_in_process, TrainStep.__call__
    is_first_attempt = not list(directory.glob("*.attempted"))

    def call_or_fail(step, *args):
        if RANK == 1 and step.context.world_size > 1 and is_first_attempt:
            (directory / "1.attempted").touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(step, *args)

    TrainStep.__call__ = call_or_fail
    cfbcnn_cli.main(["bench", "--out", str(directory), *BENCH_OPTIONS])


def print_settings(data, directory):
    distributed.resolve_precision = lambda name, device: name.replace("auto", "bf16")
    cfbcnn_cli.configure_thread_count()
    print(torch.get_num_threads(), distributed.DistributedContext().precision)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
