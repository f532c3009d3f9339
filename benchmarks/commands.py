"""Runs a command in its own process, as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd


class CommandResult(NamedTuple):
    stdout: str
    duration_seconds: float
    peak_gib: float


def run_python(*arguments):
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return CommandResult(stdout, time.perf_counter() - start_time, usage.ru_maxrss / 2**20)


def run_cli(*arguments):
    return run_python("-m", "cfbcnn_cli", *arguments)


def run_script(name, *arguments):
    return run_python(Path(__file__).with_name(name), *arguments)


def list_files(images):
    return np.array([str(Path(file).resolve()) for file, _ in images.get_sources(np.arange(len(images)))])


def write_table(path, files, labels, hierarchy, split="train"):
    """Write a table of `files` that `cfbcnn` reads. `split` is one name, or one for each file."""
    fine, coarse = np.array(hierarchy.fine)[labels], np.array(hierarchy.coarse)[labels]
    pd.DataFrame({"path": files, "fine": fine, "coarse": coarse, "split": split}).to_csv(path, index=False)
    return path


def evaluate_model(model, data):
    """Return the printed percentages by their titles."""
    lines = run_cli("evaluate", model, data).stdout.splitlines()
    return {line.rsplit(None, 1)[0]: float(line.split()[-1][:-1]) for line in lines if line.endswith("%")}
