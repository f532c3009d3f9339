import errno
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import TINY_RECIPE, Workbench, have_equal_weights, write_images

import cfbcnn_timm
from cfbcnn_cli import describe_error, main
from cfbcnn_timm import UserError
from cfbcnn_timm.data import image_store, tensor_cache
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.runtime.workspace import lock_work_directory
from cfbcnn_timm.training import algorithm, trainer
from cfbcnn_timm.training.recipes import HeadFit, Phase
from cfbcnn_timm.training.train_step import TrainStep

STEPS = (HeadFit(), Phase(3, stages=2, batch_size=16, train_batch_norm=True))
RECIPE = replace(TINY_RECIPE, linear=STEPS, joint=STEPS)
OPTIONS = {"model": "cfbcnn_test_resnet", "recipe": RECIPE, "image_size": 48}


class StepCounter:
    """Counts training steps, and raises KeyboardInterrupt at one of them."""

    def __init__(self, monkeypatch):
        self.count, self.interrupt_at, call = 0, None, TrainStep.__call__

        def count_call(*args):
            self.count += 1
            if self.count == self.interrupt_at:
                raise KeyboardInterrupt
            return call(*args)

        monkeypatch.setattr(TrainStep, "__call__", count_call)

    def interrupt_training(self, step_count, *args, **kwargs):
        self.interrupt_at = self.count + step_count
        with pytest.raises(KeyboardInterrupt):
            cfbcnn_timm.train(*args, **kwargs)


@pytest.fixture
def steps(device, monkeypatch):
    monkeypatch.setattr(trainer, "GPU_CHECKPOINT_INTERVAL_SECONDS", 0)
    return StepCounter(monkeypatch)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resumed_run_is_bit_identical_and_repeats_under_one_epoch(image_directory, tmp_path, steps, precision):
    options = OPTIONS | {"precision": precision}
    expected = cfbcnn_timm.train(image_directory, tmp_path / "complete", **options)
    required_count, steps.count = steps.count, 0
    for step_count in (5, 9, 11):
        steps.interrupt_training(step_count, image_directory, tmp_path / "resumed", **options)
    assert have_equal_weights(cfbcnn_timm.train(image_directory, tmp_path / "resumed", **options), expected)
    assert required_count < steps.count <= required_count + 3 * 3


def test_keyboard_interrupt_explains_how_to_resume(image_directory, tmp_path, steps, capsys):
    steps.interrupt_at = 1
    with pytest.raises(SystemExit, match="130"):
        main(
            ["train", str(image_directory), "--out", str(tmp_path), "--model", "linear_resnet18", "--image-size", "32"]
        )
    assert "run the same command again" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", ["nothing", "image", "label", "recipe", "augmentation", "weights", "version", "seed"]
)
def test_stale_results_are_not_reused(tmp_path, monkeypatch, steps, change):
    data, recipe = write_images(tmp_path / "images", 3), TINY_RECIPE
    first = Workbench(data, tmp_path / "used", budget_bytes=0).train_model()
    path = sorted(data.rglob("*.png"))[2]
    if change == "image":
        status = path.stat()
        path.write_bytes(sorted(data.rglob("*.png"))[-1].read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "label":
        path.rename(data / "disc" / "striped" / "0-!.png")  # the files keep their order
    elif change == "recipe":
        recipe = replace(recipe, linear=(HeadFit(), Phase(1, stages=1, lr=1e-2)))
    elif change == "augmentation":
        recipe = replace(recipe, augmentation=replace(recipe.augmentation, degrees=90))
    elif change == "weights":
        create = algorithm.timm.create_model
        monkeypatch.setattr(algorithm.timm, "create_model", lambda *a, **k: (torch.manual_seed(9), create(*a, **k))[1])
    elif change == "version":
        monkeypatch.setattr(image_store, "ALGORITHM_VERSION", 0)
    steps.count = 0
    actual, expected = (
        Workbench(data, tmp_path / name, budget_bytes=0).train_model(recipe=recipe, seed=int(change == "seed"))
        for name in ("used", "new")
    )
    assert have_equal_weights(actual, expected) and have_equal_weights(actual, first) == (
        change in ("nothing", "version")
    )
    assert steps.count == (1 if change == "nothing" else 2)


def test_train_rejects_locked_output_directory(image_directory, tmp_path):
    with lock_work_directory(tmp_path, DistributedContext()), pytest.raises(UserError, match="another run is using"):
        cfbcnn_timm.train(image_directory, tmp_path, **OPTIONS)


def test_truncated_files_and_full_disk_lose_nothing(image_directory, tmp_path, steps, monkeypatch, capsys):
    monkeypatch.setattr(tensor_cache, "CPU_MEMORY_BUDGET_BYTES", 0)
    monkeypatch.setattr(tensor_cache, "GPU_MEMORY_FRACTION", 0)
    expected, directory = cfbcnn_timm.train(image_directory, tmp_path / "complete", **OPTIONS), tmp_path / "resumed"
    steps.interrupt_training(5, image_directory, directory, **OPTIONS)
    checkpoints = {path: path.read_bytes() for path in directory.glob(".cfbcnn-work/checkpoints/*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes now fail midway, as on a full disk
    try:
        with pytest.raises(UserError, match=f"cannot write .*{os.strerror(errno.EFBIG)}"):
            cfbcnn_timm.train(image_directory, directory, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in directory.glob(".cfbcnn-work/checkpoints/*")} == checkpoints

    latest = max(checkpoints, key=lambda path: len(checkpoints[path]))
    for path in [latest, *directory.rglob("*.npy")]:
        os.truncate(path, 1000)
    with pytest.raises(UserError, match=f"{latest.name} is corrupt .* delete it"):
        cfbcnn_timm.train(image_directory, directory, **OPTIONS)
    latest.unlink()
    assert have_equal_weights(cfbcnn_timm.train(image_directory, directory, **OPTIONS), expected)
    assert ".npy is truncated" in capsys.readouterr().err


def test_non_finite_loss_names_its_step_and_saves_no_model(device, image_directory, tmp_path):
    recipe = replace(RECIPE, joint=(Phase(2, stages=2, lr=1e30, batch_size=8),))
    with pytest.raises(UserError, match=r"not finite in .*CF-BCNN"):
        cfbcnn_timm.train(image_directory, tmp_path, **OPTIONS | {"recipe": recipe})
    assert [path.name for path in tmp_path.iterdir()] == [".cfbcnn-work"]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("CUDA error: out of memory\nCompile with TORCH_USE_CUDA_DSA"), "out of memory; try"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "out of memory; try"),
        (
            RuntimeError("NCCL error: invalid usage\nLast error:\nDuplicate GPU detected"),
            "failed: NCCL .* Duplicate GPU",
        ),
        (RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer"), "lost another process"),
        (RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"), "lost another process"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "^None$"),
    ],
)
def test_errors_are_classified_by_cause(error, expected):
    assert re.search(expected, str(describe_error(error)))


KILLED_PROCESS_SCRIPT = """
import os, signal, sys, time
sys.path.insert(0, sys.argv[1])
from test_faults import OPTIONS, cfbcnn_timm, tensor_cache

# Each attempt is forked after the imports, so it spends its time on training. Every write ends with `os.fsync`.
tensor_cache.CPU_MEMORY_BUDGET_BYTES = 600_000  # some stores are resident, and the others are files
for line in sys.stdin:
    trigger, value, directory = line.split()
    if not (child := os.fork()):
        if trigger == "write":
            remaining = iter(range(1, int(value) + 1))
            os.fsync = lambda fd: next(remaining, None) or (os.ftruncate(fd, 9), os.kill(os.getpid(), signal.SIGKILL))
        cfbcnn_timm.train(sys.argv[2], directory, **OPTIONS)
        os._exit(0)
    if trigger == "time":
        time.sleep(float(value))
        os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.long
def test_resumption_is_bit_identical_after_twenty_sigkills(image_directory, tmp_path):
    command = [sys.executable, "-c", KILLED_PROCESS_SCRIPT, Path(__file__).parent, image_directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **pipes) as runner:

        def run_attempt(trigger, value, name):
            print(trigger, value, tmp_path / name, file=runner.stdin)
            return int(runner.stdout.readline())

        assert run_attempt("none", 0, "complete") == 0
        start_time = time.perf_counter()
        assert run_attempt("none", 0, "timed") == 0
        duration, generator, kill_count = time.perf_counter() - start_time, random.Random(0), 0
        expected = (tmp_path / "complete" / "model.safetensors").read_bytes()
        for index in range(40):
            trigger = ("write", generator.randrange(24)) if index % 2 else ("time", generator.uniform(0, duration))
            kill_count += run_attempt(*trigger, f"run{index}") == -signal.SIGKILL
            assert run_attempt("none", 0, f"run{index}") == 0
            assert (tmp_path / f"run{index}" / "model.safetensors").read_bytes() == expected
            if kill_count == 20:
                break
    assert kill_count == 20
