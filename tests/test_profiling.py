import shlex
import subprocess
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import PROFILE_PATH
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models import ResNet18_Weights

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.harness import peak_memory, profiling, runner
from cfbcnn_timm.harness.peak_memory import Footprint
from cfbcnn_timm.harness.profiles import Profile
from cfbcnn_timm.harness.records import Record
from cfbcnn_timm.harness.workload import ProfileTarget, Workload
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training.recipes import ALL_STAGES, QUICK

SMALL_OPTIONS = {"image_size": 32, "batch_size": 2}


def count_flops(backbone, size, class_count):
    arguments = {"model_name": "linear_cnn", "backbones": [backbone], "img_size": size, "num_classes": class_count}
    return Workload(ProfileTarget(arguments, 0, batch_size=1), DistributedContext()).count_flops()


def test_cnn_flops_match_torchvision(device):
    multiply_add_count = 1e9 * ResNet18_Weights.IMAGENET1K_V1.meta["_ops"]
    assert count_flops("resnet18", 224, 1000) == pytest.approx(2 * multiply_add_count, rel=1e-3)


def test_transformer_flops_include_attention(device):
    width, token_count, block_count = 192, 8 * 8 + 1, 12
    block = 12 * token_count * width**2 + 2 * token_count**2 * width
    expected = 2 * (block_count * block + 64 * 3 * 16**2 * width + 10 * width)
    assert count_flops("vit_tiny_patch16_224", 128, 10) == pytest.approx(expected, rel=1e-3)


def test_interleaving_cancels_drift_and_warmup_is_excluded(monkeypatch):
    """The simulated machine slows down by 5% with each call, and a first call takes 1,000 times as long."""
    clock = SimpleNamespace(seconds=0.0, factor=1.0, calls=set())

    def advance_clock(workload):
        is_first = workload not in clock.calls
        clock.calls.add(workload)
        clock.factor *= 1.05
        clock.seconds += clock.factor * workload.network.num_classes * (1000 if is_first else 1)

    monkeypatch.setattr(Workload, "train_batch", advance_clock)
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    arguments = {"model_name": "linear_cnn", "backbones": ["test_resnet"], "img_size": 32}
    targets = {str(count): ProfileTarget(arguments | {"num_classes": count}, 0, 1) for count in (2, 6)}
    durations = profiling.measure_durations(targets, 8, DistributedContext())
    assert durations["6"]["train"] / durations["2"]["train"] == pytest.approx([3 * 1.05] * 8)
    assert durations["2"]["train"].max() < 100


@given(st.lists(st.floats(1, 3), min_size=18, max_size=18), st.permutations(range(24)))
def test_load_during_three_quarters_of_calls_changes_no_timing(slowdowns, order):
    durations = 0.5 * np.array([1.0] * 6 + slowdowns)[order]
    operations = dict.fromkeys(["train", "infer", "latency"], durations) | {"train_alone": 0.8 * durations[::-1]}
    cost = profiling.build_cost(Footprint(1, 1, 1), operations, 8, profiling.FASTEST_FRACTION)
    assert (cost.train_images_per_s.median, cost.infer_images_per_s.lower, cost.latency_ms.upper) == (16, 16, 500)
    assert cost.scaling_efficiency == 0.8


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(1, 20))), st.integers(0, 3000))
def test_groups_keep_order_and_fit_in_memory(sizes, max_bytes):
    footprints = {str(index): Footprint(*size, 1) for index, size in enumerate(sizes)}

    def count_bytes(keys):
        members = [sizes[int(key)] for key in keys]
        return max(peak for peak, _ in members) + profiling.IDLE_BYTES_PER_PARAMETER * sum(n for _, n in members)

    groups = list(profiling.group_by_memory(footprints, max_bytes))
    assert list(chain(*groups)) == list(footprints)
    assert all(len(group) == 1 or count_bytes(group) <= max_bytes for group in groups)
    assert all(count_bytes([*group, following[0]]) > max_bytes for group, following in pairwise(groups))


def test_profile_only_trains_nothing_and_its_command_repeats_it(tmp_path, capsys, in_process, monkeypatch):
    monkeypatch.setattr(runner, "train_model", None)
    names = ["linear_test_resnet", "bcnn_test_resnet", "cfbcnn_test_resnet"]
    table = cfbcnn_timm.bench(profile_only=True, recipe="frozen", only=names, out=tmp_path, **SMALL_OPTIONS)
    assert "Latency (ms)" in capsys.readouterr().out and "Latency (ms)" in (tmp_path / "README.md").read_text()
    assert list(table.config[::2]) == names and not (tmp_path / "records").exists()
    assert (table.latency_ms_lower <= table.latency_ms).all() and (table.latency_ms <= table.latency_ms_upper).all()
    (first,) = Profile.read_directory(tmp_path)
    assert first.batch_size == 2 and first.configurations[names[1]] == first.configurations[names[2]]

    main(["bench", *shlex.split(first.command)[3:], "--out", str(tmp_path)])
    (second,) = Profile.read_directory(tmp_path)
    assert second.key == first.key and second.configurations != first.configurations


def test_training_needs_only_recipes_model_to_fit(tmp_path, device, monkeypatch):
    def measure_or_fail(target, context):
        is_too_large = target.arguments["hidden_size"] or target.arguments["model_name"] == "bcnn"
        return None if is_too_large else peak_memory.measure_in_process(target, context)

    monkeypatch.setattr(profiling, "measure_footprint", measure_or_fail)
    names = ["bcnn_test_resnet", "linear_test_resnet"]
    table = cfbcnn_timm.bench(recipe="scratch", epochs=1, only=names, out=tmp_path, image_size=32).set_index("config")
    assert list(table.status[names]) == ["out_of_memory", "ok"] and table.parameters.isna().all()
    assert table.recipe_parameters[names[1]] > 0 and "out of memory" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(
    ("recipe", "is_match"),
    [
        (QUICK, True),
        (QUICK.with_epochs(12).with_lr(0.1), True),
        (replace(QUICK, name="renamed"), True),
        (replace(QUICK, descriptor_size=4096), False),
        (QUICK.replace_phases("deeper", partial(replace, stages=2)), False),
    ],
)
def test_record_gets_costs_only_of_equal_layers(recipe, is_match):
    profile = Profile.read_file(PROFILE_PATH).model_copy(update={"steps": asdict(QUICK)})
    run = {"config": "cfbcnn_resnet50", "image_size": 150, "model": {"num_classes": 81}}
    record = Record.model_construct(**run, recipe=recipe.name, steps=asdict(recipe))
    assert profile.find_cost(record) == (profile.configurations[record.config].recipe if is_match else None)
    for change in ({"config": "cfbcnn_resnet18"}, {"image_size": 224}, {"model": {"num_classes": 5}}):
        assert profile.find_cost(record.model_copy(update=change)) is None


def test_version_1_profile_opens():
    profile = Profile.read_file(PROFILE_PATH)
    assert (
        profile.configurations["cfbcnn_resnet50"].recipe.flops > profile.configurations["linear_resnet50"].recipe.flops
    )
    run = {"config": "cfbcnn_resnet50", "image_size": 150, "model": {"num_classes": 81}}
    costs = [profile.find_cost(Record.model_construct(**run, recipe=name)) for name in ("quick", "quick-12")]
    assert costs == [profile.configurations["cfbcnn_resnet50"].recipe, None]


def test_peak_memory_excludes_callers_memory(device):
    ballast = torch.ones(2**31, dtype=torch.uint8, device=device)
    target = ProfileTarget({"model_name": "linear_cnn", "backbones": ["test_resnet"], "img_size": 32}, ALL_STAGES)
    assert 5 * 2**20 < peak_memory.measure_footprint(target, DistributedContext()).peak_bytes < len(ballast)


def test_killed_subprocess_counts_as_out_of_memory(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: subprocess.CompletedProcess(args, -9))
    assert peak_memory.measure_in_subprocess(ProfileTarget({}, 1), DistributedContext()) is None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("kill -TERM $$", "Terminated"),
        ("echo an earlier warning >&2; kill -TERM $$", "Terminated"),
        ("exit 7", "exit status 7"),
        ("echo Traceback >&2; echo ValueError: no >&2; exit 1", "ValueError: no"),
    ],
)
def test_failed_subprocess_has_its_cause_named(monkeypatch, script, cause):
    run, context = subprocess.run, DistributedContext()
    monkeypatch.setattr(subprocess, "run", lambda command, **options: run(["sh", "-c", script], **options))
    with pytest.raises(UserError, match=f"^cannot profile bcnn: {cause}"):
        peak_memory.measure_in_subprocess(ProfileTarget({"model_name": "bcnn"}, 1), context)
