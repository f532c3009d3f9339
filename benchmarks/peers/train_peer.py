"""Trains one peer as its documentation shows. It runs in the peers' environment, and imports nothing of ours.

DIRECTORY has `settings.json`, and `train.csv` and `scored.csv` with the columns path and label. This script adds
`logits.npy`, with a row for each scored image, and `result.json`.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image

type Scorer = Callable[[list[str]], np.ndarray]  # paths -> logits, with the classes in the order of their labels


def train_fastai(table: pd.DataFrame, backbone: str, image_size: int, seed: int, epochs: int | None) -> Scorer:
    """Without `epochs`, follow fastai's quick start. With it, add `aug_transforms` and hold out no image."""
    from fastai.vision import all as vision

    vision.set_seed(seed)
    options = {"valid_pct": 0, "batch_tfms": vision.aug_transforms()} if epochs else {}
    loaders = vision.ImageDataLoaders.from_df(
        table, path="/", seed=seed, item_tfms=vision.Resize(image_size), **options
    )
    learner = vision.vision_learner(loaders, backbone)
    learner.fine_tune(epochs or 1)
    assert list(loaders.vocab) == sorted(set(table.label))

    def compute_logits(paths: list[str]) -> np.ndarray:
        return learner.get_preds(dl=loaders.test_dl(pd.DataFrame({"path": paths})), act=vision.noop)[0].float().numpy()

    return compute_logits


def train_probe(table: pd.DataFrame, backbone: str, image_size: int, seed: int, epochs: int | None) -> Scorer:
    """Fit scikit-learn's logistic regression on the class token, with DINOv2's resize and center crop."""
    from sklearn.linear_model import LogisticRegression

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = timm.create_model(backbone, pretrained=True, num_classes=0, img_size=image_size).eval().to(device)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, image_size, image_size), "crop_pct": 0.875}
    transform = timm.data.create_transform(**config)

    @torch.inference_mode()
    def extract_features(paths: list[str]) -> np.ndarray:
        loader = torch.utils.data.DataLoader(
            paths, 16, collate_fn=lambda batch: torch.stack([transform(Image.open(p).convert("RGB")) for p in batch])
        )
        return torch.cat([model(images.to(device)).cpu() for images in loader]).numpy()

    classifier = LogisticRegression(max_iter=1000).fit(extract_features(list(table.path)), table.label)
    return lambda paths: classifier.decision_function(extract_features(paths))


PEERS = {"fastai": (train_fastai, "fastai"), "probe": (train_probe, "scikit-learn")}

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    settings = json.loads((directory / "settings.json").read_text())
    train, package = PEERS[settings.pop("peer")]
    start_time = time.perf_counter()
    score = train(pd.read_csv(directory / "train.csv"), **settings)
    duration_seconds = time.perf_counter() - start_time
    np.save(directory / "logits.npy", score(list(pd.read_csv(directory / "scored.csv").path)))
    versions = {name: version(name) for name in (package, "torch", "timm")}
    (directory / "result.json").write_text(json.dumps({"train_seconds": duration_seconds, "versions": versions}))
