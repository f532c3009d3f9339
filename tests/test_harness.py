import inspect
import re
import shlex
import subprocess
import sys

import pandas as pd
import pytest
import timm

import cfbcnn_cli
import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.dataset import DatasetSplit
from cfbcnn_timm.harness import leaderboard, runner
from cfbcnn_timm.harness.records import Record
from cfbcnn_timm.training import config
from cfbcnn_timm.training.recipes import PAPER

SMALL_BENCH = ["bench", "--image-size", "32", "--epochs", "2"]
REQUIRED_COLUMNS = """config dataset split recipe seed fine_top1 coarse_top1 test_images parameters peak_memory_mib
train_images_per_s infer_images_per_s train_seconds device precision world_size commit"""


def test_paper_recipe_matches_paper():
    for steps in (PAPER.linear, PAPER.bilinear, PAPER.joint):
        assert [(step.epochs, step.stages > 0, step.dropout) for step in steps] == [(40, False, 0.5), (20, True, 0.5)]
    assert (PAPER.views, PAPER.linear_hidden, PAPER.bilinear_hidden) == (0, 256, 128)


@pytest.mark.parametrize("name", ["linear_resnet50", "cfbcnn_resnet50@spatial"])
def test_paper_heads_have_half_a_million_weights(name):
    network = timm.create_model(
        **config.ModelSpec.parse_name(name).build_arguments(PAPER, (150, 150), 81), device="meta"
    )
    assert round(sum(p.numel() for p in network.head.parameters()) / 1e6, 1) == 0.5


def test_paper_recipe_runs_end_to_end_and_only_once(tmp_path, capsys, in_process, monkeypatch):
    names = ["linear_resnet18", "bcnn_resnet18", "cfbcnn_resnet18"]
    command = [*SMALL_BENCH, "--recipe", "paper", "--split", "paper", "--only", *names, "--out", str(tmp_path)]
    main(command)
    assert "Synthetic shapes" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "results.csv", index_col="config")
    assert table.reset_index()[REQUIRED_COLUMNS.split()].notna().all().all()
    assert set(table.dataset) == {"demo-synthetic"} and set(table.test_images) == {36}
    assert table.train_seconds["cfbcnn_resnet18"] > table.train_seconds["linear_resnet18"]
    for record in Record.read_directory(tmp_path):
        model = cfbcnn_timm.load(tmp_path / "models" / record.name)
        assert sum(p.numel() for p in model.parameters()) == table.parameters[record.config] and not model.trunk
    with pytest.raises(UserError, match="synthetic data"):
        leaderboard.publish_leaderboard(tmp_path)

    expected = (tmp_path / "results.csv").read_text()
    monkeypatch.setattr(runner, "train_model", None)
    main(command)
    assert (tmp_path / "results.csv").read_text() == expected


def test_fold_reads_no_test_image_and_failure_stops_no_other_run(tmp_path, monkeypatch, in_process):
    train_model, get_sources, read_sources = runner.train_model, DatasetSplit.get_sources, set()

    def train_or_fail(trainer, *args):
        if trainer.config.model.kind == "bcnn":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes")
        return train_model(trainer, *args)

    def record_sources(*args):
        read_sources.update(source for _, source in get_sources(*args))
        return get_sources(*args)

    monkeypatch.setattr(runner, "train_model", train_or_fail)
    monkeypatch.setattr(DatasetSplit, "get_sources", record_sources)
    options = ["--only", "bcnn_test_resnet", "linear_test_resnet", "--seeds", "3", "4", "--out", str(tmp_path)]
    main([*SMALL_BENCH, "--recipe", "scratch", "--split", "fold1", *options])
    records = Record.read_directory(tmp_path)
    assert [(r.status, r.seed) for r in records] == [("out_of_memory", 3), ("out_of_memory", 4), ("ok", 3), ("ok", 4)]
    assert len(read_sources) == 72 + 18 and records[-1].test is None
    assert records[-1].train_images + records[-1].validation.images == 72 + 18


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "no/such/directory"], "no such file or"),
        (["--split", "random"], "unknown split 'random'; choose from official, paper"),
        (["--recipe", "fast"], "unknown recipe"),
        (["--only", "resnet50"], "unknown model"),
        (["--only", "linear_resnet5"], "not a timm backbone"),
        (["--precision", "int4"], "unknown precision"),
        (["--seeds", "x"], "--seeds"),
        (["--fast"], "--fast"),
        (["--profile-only", "--no-profile"], "cannot be combined with --no-profile"),
        (["--profile-only", "--only", "linear_vgg16", "resnet50"], "unknown model"),
    ],
)
def test_invalid_option_gets_one_line(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit) as raised:
        main(["bench", "--out", str(tmp_path / "out"), *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert raised.value.code and message in line and not (tmp_path / "out").exists()


def test_help_does_not_load_torch():
    code = "import sys, cfbcnn_cli; cfbcnn_cli.main(['train', '--help']); assert 'torch' not in sys.modules"
    assert "--out" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_help_states_actual_defaults():
    bench = vars(runner.BenchmarkConfig()) | {"data": "demo", "only": "Table I", "seeds": 0}
    train = {"model": config.DEFAULT_MODEL, "recipe": config.DEFAULT_RECIPE, "image_size": config.DEFAULT_IMAGE_SIZE}
    train |= {"seed": config.TrainingConfig.seed, "precision": config.ExecutionOptions.precision}
    for command, defaults in (
        (cfbcnn_cli.run_bench, bench),
        (cfbcnn_cli.run_train, inspect.unwrap(cfbcnn_timm.train).__kwdefaults__ | train),
    ):
        matches = {
            option.name: re.search(r"\[default: (.*)\]", getattr(option, "help", "") or "") for option in command.params
        }
        stated = {name: match[1] for name, match in matches.items() if match}
        assert len(stated) > 5 and stated == {name: str(defaults[name]) for name in stated}


def test_successful_commands_print_no_library_noise(image_directory, tmp_path):
    options = ["--model", "linear_test_resnet", "--recipe", "scratch", "--epochs", "1", "--image-size", "32"]
    for arguments, line_count in (
        (["train", image_directory, "--out", tmp_path, *options], 5),
        (["predict", tmp_path, image_directory], 0),
    ):
        process = subprocess.run(
            [sys.executable, "-m", "cfbcnn_cli", *arguments], capture_output=True, text=True, check=True
        )
        assert len([line for line in process.stderr.splitlines() if "trained to" not in line]) <= line_count, (
            process.stderr
        )


@pytest.mark.parametrize("value", [False, True])
def test_recorded_command_repeats_switches(value):
    options = runner.BenchmarkConfig(compile=value, cuda_graph=value, profile=value)
    arguments = shlex.split(options.format_command(sources.read_dataset("demo"), "linear_vgg16", 0))[3:]
    parsed = runner.BenchmarkConfig(
        **cfbcnn_cli.drop_omitted(cfbcnn_cli.run_bench.make_context("bench", arguments).params)
    )
    assert parsed.compile == parsed.cuda_graph == parsed.profile == value


def test_controls_on_few_images_per_class(tmp_path, capsys, in_process):
    options = [
        "--recipe",
        "scratch",
        "--per-class",
        "2",
        "--coarse-level",
        "1",
        "--accumulate",
        "2",
        "--out",
        str(tmp_path),
    ]
    main([*SMALL_BENCH, *options, "--only", "control_fine_test_resnet", "cfbcnn_test_resnet"])
    assert "Two fine streams" in capsys.readouterr().out
    for record in Record.read_directory(tmp_path):
        assert record.train_images == 2 * record.model["num_classes"]
        assert record.command.endswith("--accumulate 2 --coarse-level 1 --per-class 2")
