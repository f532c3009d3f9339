"""The `cfbcnn` command. It is outside the package, whose import loads torch, so that `--help` responds at once.

An option that the user omits is not passed on, so the package alone defines the defaults.
"""

import atexit
import gc
import importlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

COUNT = click.IntRange(min=1)
SEED = click.IntRange(min=0)
PATH = click.Path(path_type=Path)
RECIPE_NAMES = "quick, deep, full, guided, frozen, paper, scratch or a TOML file."
MODEL_SYNTAX = "KIND_BACKBONE[+BACKBONE][@OPTION[+OPTION]]; an option is a pooling, attention, pooled or zoom."
DEFAULT_MODEL = "cfbcnn_vit_small_patch14_dinov2+convnext_tiny@covariance+attention+pooled"
LOST_PEER_PATTERN = re.compile(r"connection (closed|reset)|broken pipe|timed out|timeout|remote process exited", re.I)

Command = Callable[..., None]


def combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def import_plugins(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    """Import modules by name, from the working directory too, or by the path of a Python file."""
    for name in names:
        path = Path(name)
        directory, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
        sys.path.append(str(directory.resolve()))
        try:
            imported = importlib.import_module(module)
        except (ImportError, SyntaxError, TypeError, ValueError) as error:
            raise click.BadParameter(f"cannot import {name}: {error}") from error
        if path.suffix == ".py" and Path(getattr(imported, "__file__", "")).resolve() != path.resolve():
            raise click.BadParameter(f"{name} has the name of another module; rename it")
    return names


def create_plugin_option(*, expose_value: bool = False) -> Callable[[Command], Command]:
    return click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="MODULE",
        callback=import_plugins,
        expose_value=expose_value,
        help="Import this module or Python file, which registers poolings, datasets or backbones.",
    )


plugin_option = create_plugin_option()
precision_option = click.option("--precision", help="auto, fp32, bf16 or fp16.  [default: auto]")
training_options = combine_options(
    click.option(
        "--resize-mode", type=click.Choice(["squash", "crop"]), help="crop keeps the aspect ratio and takes the center."
    ),
    click.option("--epochs", type=COUNT, help="Scale the recipe so that its longest phase has this many epochs."),
    click.option("--lr", type=click.FloatRange(0, min_open=True), help="Scale all rates to this peak stream rate."),
    click.option("--batch-size", type=COUNT, help="The images in a training step, over all processes."),
    click.option("--optimizer", help="Any of timm's, such as sgd or lion."),
    click.option("--log-with", help="One of Accelerate's trackers, such as tensorboard or wandb."),
    click.option("--hierarchy", type=PATH, help="A table with the columns fine and coarse, and any higher levels."),
    click.option("--coarse-level", type=COUNT, help="The directory depth of the coarse classes; 1 is the top."),
    precision_option,
    click.option("--accumulate", type=COUNT, help="Split each batch into this many micro-batches.  [default: 1]"),
    click.option("--compile", is_flag=True, default=None, help="Use torch.compile, which pays off in long runs."),
    click.option("--cuda-graph/--no-cuda-graph", default=None, help="Replay GPU training steps as a CUDA graph."),
)
format_option = click.option("--format", "output_format", default="table", type=click.Choice(["table", "csv", "json"]))
column_options = combine_options(
    click.option("--split-column", help="A table's column of splits, or `none` to train on every image."),
    click.option("--encoding", help="The encoding of a text table that is not UTF-8 and has no byte-order mark."),
    *(
        click.option(f"--{role}-column", help=f"A table's column of {contents}, if its name is not a usual one.")
        for role, contents in (("image", "images or their paths"), ("fine", "fine labels"), ("coarse", "coarse labels"))
    ),
)


def drop_omitted(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


class MultiValueCommand(click.Command):
    """Parses `--seeds 0 1 2` as `--seeds 0 --seeds 1 --seeds 2`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        multi_value_flags = {name for option in self.params if option.multiple for name in option.opts}
        arguments: list[str] = []
        for argument in args:
            if not argument.startswith("-") and len(arguments) > 1 and arguments[-2] in multi_value_flags:
                arguments.append(arguments[-2])
            arguments.append(argument)
        return super().parse_args(ctx, arguments)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(package_name="cfbcnn-timm")
def cfbcnn() -> None:
    """Tell look-alike things apart in photos, with coarse-to-fine bilinear CNNs."""


@cfbcnn.command("train")
@click.argument("data")
@click.option("--out", required=True, type=PATH, help="A new directory for the model.")
@click.option("--model", help=f"{MODEL_SYNTAX}  [default: {DEFAULT_MODEL}]")
@click.option("--recipe", help=f"{RECIPE_NAMES}  [default: guided]")
@click.option("--image-size", type=COUNT, help="The side length in pixels; zoom doubles the default.  [default: 224]")
@click.option("--seed", type=SEED, help="[default: 0]")
@training_options
@column_options
@plugin_option
def run_train(**options: Any) -> None:
    """Train a classifier on a directory, table or Hub dataset."""
    from cfbcnn_timm import train

    train(**drop_omitted(options))


@cfbcnn.command("update")
@click.argument("model", metavar="DIR")
@click.argument("data")
@click.option("--out", required=True, type=PATH, help="A new directory for the updated model.")
@column_options
@precision_option
@plugin_option
def run_update(**options: Any) -> None:
    """Add classes, or images of existing classes, without the old images."""
    from cfbcnn_timm import update

    update(**drop_omitted(options))


@cfbcnn.command("audit")
@click.argument("data")
@format_option
@click.option("--report", type=PATH, help="Write an HTML report with pictures.")
@click.option("--model", help="The frozen model that gives the features; by default a DINOv2-S.")
@click.option("--image-size", type=COUNT, help="The side length in pixels; zoom doubles the default.  [default: 224]")
@column_options
@precision_option
@plugin_option
def run_audit(output_format: str, **options: Any) -> None:
    """Rank probable label errors, duplicates and outliers."""
    from cfbcnn_timm import audit
    from cfbcnn_timm.inference.audit_report import format_audit, format_summary

    table = audit(**drop_omitted(options))
    if os.environ.get("RANK", "0") == "0":
        for text in format_audit(table, output_format):
            click.echo(os.fsencode(text), nl=False)
        click.echo(format_summary(table), err=True)


@cfbcnn.command("predict")
@click.argument("model", metavar="DIR")
@click.argument("images", nargs=-1, required=True, metavar="IMAGE_OR_DIRECTORY...")
@format_option
@click.option("--top-k", default=1, type=COUNT, help="List this many fine classes.")
@click.option("--min-confidence", type=click.FloatRange(0, 1), help="Below it, give only the coarse class.")
@precision_option
@plugin_option
def run_predict(output_format: str, **options: Any) -> None:
    """Classify images. If any is unreadable, classify the others and exit with status 1."""
    from cfbcnn_timm import predict
    from cfbcnn_timm.inference.formats import FORMATS
    from cfbcnn_timm.inference.predictions import Prediction
    from cfbcnn_timm.runtime.errors import escape_control_characters

    error_count = 0

    def report_errors(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
        nonlocal error_count
        for prediction in predictions:
            if prediction.error:
                error_count += 1
                click.echo(f"error: {escape_control_characters(prediction.error)}", err=True)
            yield prediction

    for text in FORMATS[output_format](report_errors(predict(**drop_omitted(options))), options["top_k"]):
        click.echo(os.fsencode(text), nl=False)  # as bytes, since a file name need not be valid Unicode
    if error_count:
        sys.exit(1)


@cfbcnn.command("evaluate")
@click.argument("model", metavar="DIR")
@click.argument("data")
@click.option("--split", help="train, val or test.  [default: the last of these that DATA has]")
@click.option("--report", "report_path", type=PATH, help="The HTML report.  [default: DIR/report.html]")
@column_options
@precision_option
@plugin_option
def run_evaluate(report_path: Path | None, **options: Any) -> None:
    """Score a model on labeled images, and write a report."""
    from cfbcnn_timm import evaluate
    from cfbcnn_timm.inference.report import write_report
    from cfbcnn_timm.runtime.errors import escape_control_characters

    report_path = report_path or Path(options["model"], "report.html")
    evaluation = evaluate(**drop_omitted(options))
    for line in str(evaluation).splitlines():
        click.echo(escape_control_characters(line))
    write_report(evaluation, report_path)
    click.echo(f"Per-class metrics, the confusion matrix and the most confident errors are in {report_path}")


@cfbcnn.command("explain")
@click.argument("model", metavar="DIR")
@click.argument("images", nargs=-1, required=True, metavar="IMAGE...")
@click.option("--out", type=PATH, help="The output directory.  [default: explanations]")
@precision_option
@plugin_option
def run_explain(**options: Any) -> None:
    """Draw a Grad-CAM heatmap for the coarse and the fine stream."""
    from cfbcnn_timm import explain

    for path in explain(**drop_omitted(options)):
        click.echo(path)


@cfbcnn.command("export")
@click.argument("model", metavar="DIR")
@click.option("--onnx", "path", required=True, type=PATH, metavar="FILE")
@click.option("--int8", "image_directory", metavar="PHOTOS", help="Quantize to 8 bits, calibrated on this directory.")
@plugin_option
def run_export(model: str, path: Path, image_directory: str | None) -> None:
    """Write an ONNX file, checked against torch."""
    from cfbcnn_timm import export, export_int8

    if image_directory is None:
        click.echo(f"wrote {path}; onnxruntime and torch agree to {export(model, path):.0e}")
    else:
        agreement = export_int8(model, path, image_directory)
        click.echo(f"wrote {path}; it gives the fp32 prediction on {agreement:.1%} of the checked images")


@cfbcnn.command("bench", cls=MultiValueCommand)
@click.option("--data", help="demo, grocery, cub, cars, aircraft, a path or a Hub dataset.  [default: demo]")
@click.option("--split", help="official, paper, or fold0 to fold4 for tuning.  [default: official]")
@click.option("--only", multiple=True, metavar="CONFIG...", help=f"{MODEL_SYNTAX}  [default: Table I]")
@click.option("--seeds", multiple=True, type=SEED, metavar="N...", help="[default: 0]")
@click.option("--out", type=PATH, help="[default: runs/bench]")
@click.option("--image-size", type=COUNT, help="The side length in pixels.  [default: 150]")
@click.option("--recipe", help=f"{RECIPE_NAMES}  [default: quick]")
@training_options
@column_options
@click.option("--per-class", type=COUNT, help="Train on at most this many images per class, sampled by the seed.")
@click.option("--profile/--no-profile", default=None, help="Measure memory and throughput too; on by default.")
@click.option("--profile-only", is_flag=True, help="Train nothing; measure the costs of all configurations together.")
@click.option("--deal", is_flag=True, help="Give each process whole configurations, not batch shards.")
@create_plugin_option(expose_value=True)
def run_bench(**options: Any) -> None:
    """Measure the accuracy, memory and throughput of the paper's Table I."""
    from cfbcnn_timm import bench

    bench(**drop_omitted(options))


@cfbcnn.command("leaderboard")
@click.argument("directory", default="leaderboards", type=PATH, metavar="[DIR]")
@click.option("--check", is_flag=True, help="Write nothing, and fail if the files are stale.")
def run_leaderboard(directory: Path, check: bool) -> None:
    """Build results.csv, README.md, index.html, plot.svg and tables.tex from DIR/records and DIR/profiles."""
    from cfbcnn_timm.harness.leaderboard import publish_leaderboard

    publish_leaderboard(directory, check=check)


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. A user error is printed and raises `SystemExit`."""
    try:
        cfbcnn.main(args, "cfbcnn", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        exit_with_message(f"error: {error.format_message()}", 2)
    except click.Abort:
        exit_with_message("interrupted; run the same command again to resume from the last checkpoint", 130)
    except Exception as error:
        if not (message := describe_error(error)):
            raise
        exit_with_message(f"error: {message}", 1)


def describe_error(error: Exception) -> str | None:
    """Return the message for the user, or None if `error` is a defect that needs its traceback."""
    from cfbcnn_timm.runtime.devices import is_out_of_memory
    from cfbcnn_timm.runtime.errors import UserError, escape_control_characters

    lines = [escape_control_characters(line) for line in str(error).splitlines()]
    if isinstance(error, UserError | OSError):
        return "\n".join(lines)
    if is_out_of_memory(error):
        return "out of memory; try --accumulate 4, a smaller --image-size or a smaller model"
    if not (isinstance(error, RuntimeError) and re.search("gloo|nccl", str(error), re.I)):
        return None
    if cause := next(filter(LOST_PEER_PATTERN.search, lines), None):
        return f"lost another process ({cause[:240]}); run the same command again to resume"
    return f"communication between the processes failed: {' '.join(lines)}"


def exit_with_message(message: str, exit_code: int) -> NoReturn:
    # Most errors occur on every rank. Rank 0 prints first, and the launcher then terminates the others.
    if int(os.environ.get("RANK", "0")) > 0:
        time.sleep(5)
    click.echo(message, err=True)
    sys.exit(exit_code)


def configure_thread_count() -> None:
    """Replace the launcher's default of one thread per process, which leaves most of a CPU idle."""
    if "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        import torch

        from cfbcnn_timm.runtime.devices import count_cpu_cores

        torch.set_num_threads(max(1, count_cpu_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def run_process(args: Sequence[str] | None = None) -> None:
    """Run `main` as a process entry point. Garbage collection of torch's modules would add a second to each command."""
    gc.set_threshold(50_000)
    has_succeeded = False

    @atexit.register  # registered first, so that it runs after the libraries' handlers
    def skip_interpreter_teardown() -> None:
        if has_succeeded:
            os._exit(0)

    configure_thread_count()
    main(args)
    sys.stdout.flush()
    has_succeeded = True


if __name__ == "__main__":
    run_process()
