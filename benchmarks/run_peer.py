"""Trains a peer on the images that `bench` would use, scores it with our metrics, and writes its record."""

import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
import torch
from commands import list_files

from cfbcnn_timm.data import sources
from cfbcnn_timm.data.tensor_cache import TensorCache
from cfbcnn_timm.harness import leaderboard, records
from cfbcnn_timm.harness.benchmark_data import split_dataset
from cfbcnn_timm.harness.bootstrap import encode_outcomes
from cfbcnn_timm.harness.options import SPLIT_NAMES
from cfbcnn_timm.inference.metrics import compute_metrics
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.runtime.hashing import compute_hash
from cfbcnn_timm.training.algorithm import hash_pretrained_weights

SCRIPT = Path(__file__).parent / "peers" / "train_peer.py"
DEFAULT_BACKBONES = {"fastai": "convnext_tiny.fb_in22k", "probe": "vit_small_patch14_dinov2.lvd142m"}


@click.command(context_settings={"show_default": True})
@click.argument("peer", type=click.Choice(list(DEFAULT_BACKBONES)))
@click.option("--data", required=True)
@click.option("--split", default="official", type=click.Choice(SPLIT_NAMES))
@click.option("--backbone", help="A timm name with its tag.")
@click.option("--image-size", default=224)
@click.option("--epochs", type=click.IntRange(min=1), help="fastai's unfrozen epochs, to match our training time.")
@click.option("--seeds", "seed", default=0, help="One seed.")
@click.option("--python", "interpreter", default=".venv-peers/bin/python", help="That of the peers' environment.")
@click.option("--out", "output_directory", default="runs/bench", type=click.Path(path_type=Path))
def run_peer(
    peer: str,
    data: str,
    split: str,
    backbone: str | None,
    image_size: int,
    epochs: int | None,
    seed: int,
    interpreter: str,
    output_directory: Path,
) -> None:
    if epochs and peer != "fastai":
        raise click.UsageError(f"--epochs has no effect on {peer}")
    backbone = backbone or DEFAULT_BACKBONES[peer]
    weight_hash = hash_pretrained_weights(backbone)  # which also downloads them, outside the timed part
    dataset, context = sources.read_dataset(data), DistributedContext("fp32")
    settings = {"peer": peer, "backbone": backbone, "image_size": image_size, "seed": seed, "epochs": epochs}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        images = split_dataset(dataset, split, [seed], None, (8, 8), "squash", TensorCache(directory, context))[seed]
        scores_field, scored = ("test", images.test) if len(images.test.split) else ("validation", images.val)
        for name, store in (("train", images.train), ("scored", scored)):
            table = pd.DataFrame({"path": list_files(store.split), "label": store.split.labels})
            table.to_csv(directory / f"{name}.csv", index=False)
        (directory / "settings.json").write_text(json.dumps(settings))
        subprocess.run([interpreter, SCRIPT, directory], check=True)
        logits, result = np.load(directory / "logits.npy"), json.loads((directory / "result.json").read_text())
        data_hash = compute_hash(images.train.data_hash, scored.data_hash)
    labels, parents = scored.split.labels, dataset.hierarchy.parents
    arguments = [peer, "--data", dataset.name if dataset.is_named else data, "--split", split, "--backbone", backbone]
    arguments += ["--image-size", image_size, *(["--epochs", epochs] if epochs else []), "--seeds", seed]
    record = records.Record(
        status="ok",
        key=compute_hash(settings, data_hash, context.device_name, result["versions"]),
        command=f"python benchmarks/run_peer.py {shlex.join(map(str, arguments))}",
        config=f"peer_{peer}_{backbone.partition('.')[0]}",
        dataset=dataset.name,
        split=split,
        recipe=f"epochs-{epochs}" if epochs else "defaults",
        seed=seed,
        image_size=image_size,
        steps={"epochs": epochs},
        model={"backbones": [backbone], "num_classes": len(parents)},
        train_images=len(images.train.split),
        data_digest=data_hash,
        dataset_digest=images.dataset_hash,
        weight_digests={backbone: weight_hash},
        device=context.device_name,
        precision=context.precision,
        world_size=1,
        commit=records.get_git_commit(),
        versions=result["versions"],
        train_seconds=round(result["train_seconds"], 1),
        outcomes=encode_outcomes(logits.argmax(1), labels, parents, images.scored_groups),
        **{scores_field: {"images": len(labels), **compute_metrics(torch.from_numpy(logits), labels, parents)}},
    )
    record.write_file(output_directory)
    click.echo(leaderboard.format_summary([record]))


if __name__ == "__main__":
    run_peer()
