"""Real gloo ranks on the CPU."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from safetensors.torch import load_file

import cfbcnn_timm
from cfbcnn_timm.harness.profiles import Profile
from cfbcnn_timm.harness.records import Record
from cfbcnn_timm.runtime.devices import count_cpu_cores

SCRIPT = Path(__file__).with_name("rank_script.py")
ENVIRONMENT = os.environ | {
    "ACCELERATE_USE_CPU": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's network interfaces")


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch_ranks(world_size, *arguments, core_count=None):
    options = ["--multi_gpu", "--main_process_port", find_free_port()] if world_size > 1 else ["--cpu"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "--num_processes", str(world_size)]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: core_count or world_size]))
    command = ["taskset", "-c", cores, *command, *arguments]
    process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr[-6000:]
    return process.stdout


def run_two_nodes(*arguments, namespaces=()):
    """Run two ranks without a launcher that would terminate one when the other fails. Return exit codes and stderr."""
    environment = ENVIRONMENT | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    if namespaces:
        environment |= {"MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "node"}
    prefixes = [["ip", "netns", "exec", name] for name in namespaces] or [[], []]
    processes = [
        subprocess.Popen(
            [*prefix, sys.executable, SCRIPT, *arguments],
            env=environment | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, prefix in enumerate(prefixes)
    ]
    try:
        stderr_messages = [process.communicate(timeout=120)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], stderr_messages


@pytest.fixture
def namespaces():
    """Two network namespaces that are connected only to each other. Without the privileges for them, there are none."""
    names = [f"cfbcnn-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        yield []
        return
    commands = [f"netns add {names[1]}", f"link add node netns {names[0]} type veth peer name node netns {names[1]}"]
    for host, name in enumerate(names, 1):
        commands += [
            f"-n {name} addr add 192.0.2.{host}/30 dev node",
            f"-n {name} link set node up",
            f"-n {name} link set lo up",
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize(("options", "precision"), [([], "bf16"), (["--mixed_precision", "no"], "fp32")])
def test_launched_process_uses_its_cores_and_requested_precision(options, precision):
    output = launch_ranks(1, *options, SCRIPT, "print_settings", ".", ".", core_count=2)
    assert output.split() == [str(min(2, count_cpu_cores())), precision]


def test_two_ranks_divide_work_and_match_one_rank(image_directory, tmp_path):
    for world_size in (1, 2):
        launch_ranks(world_size, SCRIPT, "train_every_recipe", image_directory, tmp_path / str(world_size))
    single, first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("1/0", "2/0", "2/1"))
    assert [report["world_size"] for report in (single, first, second)] == [1, 2, 2]
    assert first["weights"] == second["weights"] and len(first["weights"]) == len(single["weights"]) > 25
    assert max(first["frozen_image_count"], second["frozen_image_count"]) < 0.7 * single["frozen_image_count"]

    one, two = (load_file(tmp_path / world_size / "0.safetensors") for world_size in "12")
    assert len(two["logits"]) == 35
    torch.testing.assert_close(two.pop("logits"), one.pop("logits"), atol=0.03, rtol=0)
    # Adam turns the rounding error of a gradient near zero into a full step, so single weights may differ by a few.
    differences = torch.cat([(one[name] - two[name]).abs().flatten() for name in one if name.startswith("streams")])
    assert differences.mean() < 1e-7 and differences.max() < 1e-3


def test_killed_node_stops_other_node_and_run_resumes(image_directory, tmp_path, namespaces):
    exit_codes, stderr = run_two_nodes("kill_second_rank", image_directory, tmp_path, namespaces=namespaces)
    assert exit_codes == [1, -9] and "error: lost another process" in stderr[0], stderr
    exit_codes, stderr = run_two_nodes("run_training", image_directory, tmp_path, namespaces=namespaces)
    assert exit_codes == [0, 0] and "failed lookup" not in stderr[1], stderr
    assert cfbcnn_timm.load(tmp_path).num_classes == 4


def test_ranks_must_share_file_system(image_directory, tmp_path):
    exit_codes, stderr = run_two_nodes("use_separate_directories", image_directory, tmp_path)
    assert exit_codes == [1, 1] and "ranks [1] do not see the same" in stderr[0]


def test_out_of_memory_on_one_rank_stops_job_and_mixed_devices_share_record(tmp_path):
    exit_codes, stderr = run_two_nodes("run_benchmark_on_mixed_devices", ".", tmp_path)
    assert exit_codes == [1, 1] and "error: out of memory" in stderr[1] and "lost another process" in stderr[0], stderr
    assert run_two_nodes("run_benchmark_on_mixed_devices", ".", tmp_path)[0] == [0, 0]
    assert [(r.status, r.device, r.precision, r.world_size) for r in Record.read_directory(tmp_path)] == [
        ("ok", "A + B", "fp32", 2)
    ]
    (profile,) = Profile.read_directory(tmp_path)
    assert all(costs.recipe.scaling_efficiency > 0 for costs in profile.configurations.values())


@pytest.mark.long
def test_benchmark_runs_data_parallel_and_task_parallel(tmp_path):
    models = ["--only", "linear_test_resnet", "cfbcnn_test_resnet", "linear_test_convnext"]
    command = [ROOT / "bench.py", "--recipe", "scratch", "--epochs", "2", "--image-size", "32", *models]
    for name, world_size, options in (("single", 1, []), ("task", 2, ["--deal"]), ("data", 2, [])):
        launch_ranks(world_size, *command, *options, "--out", tmp_path / name)
    single, task_parallel, data_parallel = (
        Record.read_directory(tmp_path / name) for name in ("single", "task", "data")
    )
    timings = {"train_seconds", "paper_cost", "recipe_cost"}
    assert [r.model_dump(exclude=timings) for r in task_parallel] == [r.model_dump(exclude=timings) for r in single]
    assert [(r.world_size, r.paper_cost.devices, r.test.images) for r in data_parallel] == [(2, 2, 54)] * 3
