"""What a competent user would write today with timm and a DataLoader. Run as `python plain.py NAME ARGUMENT...`."""

import csv
import itertools
import math
import sys
import time
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import cfbcnn_timm  # noqa: F401
from cfbcnn_timm.runtime.devices import PRECISIONS, configure_allocator, get_default_device, resolve_precision

DEVICE = get_default_device()
DTYPE = PRECISIONS[resolve_precision("auto", DEVICE)]
LOADER_OPTIONS = {
    "num_workers": 14 if DEVICE.type == "cuda" else 1,
    "pin_memory": DEVICE.type == "cuda",
    "multiprocessing_context": "fork",
}
configure_allocator()  # the references get our allocator settings too


class ImageDataset(Dataset):
    def __init__(self, items, transform):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        file, label = self.items[index]
        return self.transform(Image.open(file).convert("RGB")), label


def list_items(grocery_directory, split):
    rows = [line.split(", ") for line in Path(grocery_directory, f"{split}.txt").read_text().splitlines()]
    return [(Path(grocery_directory, file), int(label)) for file, label, _ in rows]


def compute_logits(model, x):
    with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
        return model(x.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)).float()


@torch.inference_mode()
def compute_probabilities(model, items):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model.to(DEVICE, memory_format=torch.channels_last).eval()
    loader = DataLoader(ImageDataset(items, transform), 32, **LOADER_OPTIONS)
    return torch.cat([compute_logits(model, x).softmax(1).cpu() for x, _ in loader])


def predict_directory(directory, images_directory):
    model = timm.create_model(f"local-dir:{directory}", pretrained=True)
    files = sorted(Path(images_directory).rglob("*.jpg"))
    confidences, labels = compute_probabilities(model, [(file, 0) for file in files]).max(1)
    names = [model.pretrained_cfg["label_names"][label] for label in labels]
    csv.writer(sys.stdout).writerows(
        [("path", "fine", "confidence"), *zip(files, names, confidences.tolist(), strict=True)]
    )


def fine_tune_convnext(grocery_directory, seconds):
    """Every layer of one ConvNeXt-T, for `seconds`. Prints the epochs and the test accuracy."""
    start, seconds = time.perf_counter(), float(seconds)
    torch.manual_seed(0)
    model = timm.create_model("convnext_tiny.fb_in22k", pretrained=True, num_classes=81)
    model.to(DEVICE, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config, is_training=True, scale=(0.25, 1), color_jitter=0.15)
    loader = DataLoader(
        ImageDataset(list_items(grocery_directory, "train"), transform), 32, shuffle=True, **LOADER_OPTIONS
    )
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("head.fc")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": model.head.fc.parameters()}], fused=True)
    step_count = 0
    for x, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        if (progress := (time.perf_counter() - start) / seconds) >= 1:
            break
        for group, peak in zip(optimizer.param_groups, (1e-4, 1e-3), strict=True):
            group["lr"] = peak * min(progress / 0.1, (1 + math.cos(math.pi * progress)) / 2)
        optimizer.zero_grad()
        F.cross_entropy(compute_logits(model, x), labels.to(DEVICE, non_blocking=True), label_smoothing=0.1).backward()
        optimizer.step()
        step_count += 1
    test = list_items(grocery_directory, "test")
    is_correct = compute_probabilities(model, test).argmax(1) == torch.tensor([label for _, label in test])
    print(step_count / len(loader), 100 * is_correct.float().mean().item())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
