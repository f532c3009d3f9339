"""Times our code and a plain reference alternately, in one run. The ratios are printed at the end."""

import shlex
import statistics
import time
from pathlib import Path

import pytest

from cfbcnn_timm.data import sources
from cfbcnn_timm.data.sources import grocery
from cfbcnn_timm.harness import records
from cfbcnn_timm.runtime.devices import configure_allocator, get_default_device, get_device_name, synchronize_device

SUMMARY_LINES = []


def pytest_addoption(parser):
    parser.addoption("--grocery", default="grocery", help="the Grocery directory, if it is not to be downloaded")
    parser.addoption("--model", help="a model directory, if one is not to be trained")
    parser.addoption("--cub", default="cub", help="the CUB-200-2011 directory, if it is not to be downloaded")
    parser.addoption("--reuse", help="a directory that keeps the models of test_update and the features of CUB")
    parser.addoption("--train-options", default="", help="options of `cfbcnn train`, in place of its defaults")
    parser.addoption("--paper-epochs", type=int, help="the frozen epochs of `paper`; 40 on a GPU and 4 on a CPU")


def pytest_configure():
    configure_allocator()  # for the references too


@pytest.fixture(scope="session")
def grocery_directory(request):
    path = request.config.getoption("--grocery")
    return grocery.download() if path == "grocery" else Path(path)


@pytest.fixture(scope="session")
def cub(request):
    return sources.read_dataset(request.config.getoption("--cub"))


@pytest.fixture
def train_options(request, benchmark):
    benchmark.extra_info["train_options"] = options = request.config.getoption("--train-options")
    return shlex.split(options)


def pytest_benchmark_update_json(output_json):
    """Make `--benchmark-json` a record that can be published: it names the device and the commit, and no host."""
    output_json["machine_info"] = {"device": get_device_name(get_default_device()), **records.get_package_versions()}
    output_json["commit_info"] = {"id": records.get_git_commit()}


def measure_duration(function):
    start_time = time.perf_counter()
    function()
    synchronize_device(get_default_device())
    return time.perf_counter() - start_time


@pytest.fixture
def compare_timings(benchmark, request):
    """`compare_timings(ours, name=reference, ...)` returns our speedup over each reference, from median durations."""

    def compare(ours, rounds=5, warmup_rounds=1, **references):
        durations = {name: [] for name in references}

        def run_references():  # before each of our rounds, so that drift in the machine's speed affects all equally
            for name, reference in references.items():
                durations[name].append(measure_duration(reference))

        benchmark.pedantic(
            lambda: measure_duration(ours), setup=run_references, rounds=rounds, warmup_rounds=warmup_rounds
        )
        median = benchmark.stats.stats.median
        speedups = {name: statistics.median(values[warmup_rounds:]) / median for name, values in durations.items()}
        benchmark.extra_info.update(speedups)
        ratios = ", ".join(f"{speedup:.2f}x {name}" for name, speedup in speedups.items())
        SUMMARY_LINES.append(f"{request.node.name}: {median:.4g} s; {ratios}")
        return speedups

    return compare


@pytest.fixture
def report_metrics(benchmark):
    def report(**metrics):
        benchmark.extra_info.update(metrics)
        SUMMARY_LINES.append("    " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))

    return report


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"speedup over each reference, on {get_device_name(get_default_device())}")
    for line in SUMMARY_LINES:
        terminalreporter.line(line)
