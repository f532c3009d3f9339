"""Algorithm 1 and its baselines as an ordinary timm, DataLoader and Accelerate loop, one configuration at a time.

Run as `python plain_algorithm.py FUNCTION ARGUMENT...`. A dataset is a CSV file of path, fine, coarse and split.
The loop has our layers, learning rates, sampler, augmentation and allocator settings.
"""

import csv
import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import timm
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image
from plain import DEVICE, LOADER_OPTIONS, ImageDataset
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

from cfbcnn_timm.data.augmentation import Augmentation
from cfbcnn_timm.data.sampling import ViewSampler
from cfbcnn_timm.harness.table_one import IMAGE_SIZE, TABLE_ONE
from cfbcnn_timm.runtime.devices import resolve_precision
from cfbcnn_timm.training.train_step import compute_lr_factor

SOURCE_SIZE = round(1.3 * IMAGE_SIZE)


def create_backbone(name, pretrained=True):
    if name == "vgg16":  # up to relu5_3
        return timm.create_model("vgg16.tv_in1k", pretrained=pretrained).features[:-1]
    return timm.create_model(f"{name}.tv_in1k", pretrained=pretrained, num_classes=0, global_pool="")


class Model(nn.Module):
    """One stream with average pooling, or two with grouped bilinear pooling."""

    def __init__(self, streams, channel_count, class_count, *, has_paper_head):
        super().__init__()
        self.streams = nn.ModuleList(streams)
        width = channel_count if len(streams) == 1 else 32768 if has_paper_head else 65536
        self.group_count, hidden_size = channel_count**2 // width, 256 // len(streams) if has_paper_head else width
        layers = [nn.Dropout(0.5), nn.Linear(width, hidden_size), nn.ReLU()] if has_paper_head else []
        self.head = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(hidden_size, class_count))

    def forward(self, x):
        maps = [stream(x.contiguous(memory_format=torch.channels_last)).flatten(2) for stream in self.streams]
        if len(maps) == 1:
            return self.head(maps[0].mean(2))
        with torch.autocast(x.device.type, enabled=False):
            a, b = (features.float().unflatten(1, (self.group_count, -1)) for features in maps)
            y = (a @ b.mT).flatten(1) / a.shape[3]
            z = 16 * F.normalize(y / torch.sqrt(y.abs() + 1e-4))
        return self.head(z)


class AugmentedDataset:
    """Item r is row r of `views`, decoded and augmented in a DataLoader worker."""

    def __init__(self, items, views, normalize):
        self.items, self.views, self.normalize = items, views, normalize

    def __getitem__(self, row):
        path, label = self.items[self.views.image_indices[row]]
        pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB").resize((SOURCE_SIZE, SOURCE_SIZE))))
        return self.normalize(
            self.views.augmenter(pixels[None], self.views.parameters.values[row, None])[0] / 255
        ), label


class Experiment:
    def __init__(self, table_path, backbone_name, *, is_paper):
        self.rows = list(csv.DictReader(Path(table_path).read_text().splitlines()))
        config = timm.get_pretrained_cfg(f"{backbone_name}.tv_in1k")
        self.normalize, self.is_paper = transforms.Normalize(config.mean, config.std), is_paper
        self.accelerator = Accelerator(mixed_precision=resolve_precision("auto", DEVICE).replace("fp32", "no"))

    def list_classes(self, level):
        return sorted({row[level] for row in self.rows})

    def list_items(self, split, level):
        classes = self.list_classes(level)
        return [(row["path"], classes.index(row[level])) for row in self.rows if row["split"] == split]

    def create_loader(self, level, epoch_count, namespace):
        """Return the batches of all epochs of a phase."""
        labels = np.array([label for _, label in self.list_items("train", "fine")])
        images = SimpleNamespace(split=SimpleNamespace(labels=labels), pixels=SimpleNamespace(key=""))
        sampler = ViewSampler(images, Augmentation(), (IMAGE_SIZE, IMAGE_SIZE), 0, torch.device("cpu"))
        image_indices = sampler.sample_epoch_indices(np.arange(len(labels)), epoch_count, 1, namespace)
        views, epochs = sampler.assign_views(image_indices, 0, namespace)
        batches = [batch for rows in epochs for batch in np.array_split(rows, math.ceil(len(rows) / 32))]
        dataset = AugmentedDataset(self.list_items("train", level), views, self.normalize)
        return DataLoader(dataset, batch_sampler=batches, **LOADER_OPTIONS)

    def train_phase(self, model, data_loader, lr, head_lr):
        """With `lr=0`, the streams are frozen."""
        model.to(DEVICE, memory_format=torch.channels_last).train()
        model.streams.requires_grad_(lr > 0).train(not self.is_paper)
        groups = [
            {
                "params": [p for p in module.parameters() if (p.ndim > 1) == bool(decay)],
                "lr": rate,
                "weight_decay": decay,
            }
            for module, rate in ((model.streams, lr), (model.head, head_lr))
            for decay in (0.05, 0)
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: compute_lr_factor(step, len(data_loader)))
        for x, target in data_loader:
            with self.accelerator.autocast():
                logits = model(x.to(DEVICE, non_blocking=True))
            target = target.to(DEVICE, non_blocking=True)
            self.accelerator.backward(
                F.cross_entropy(logits.float(), target, label_smoothing=0 if self.is_paper else 0.1)
            )
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    @torch.no_grad()
    def compute_accuracy(self, model):
        resize = transforms.Resize((IMAGE_SIZE, IMAGE_SIZE), transforms.InterpolationMode.BICUBIC)
        dataset = ImageDataset(
            self.list_items("val", "fine"), transforms.Compose([resize, transforms.ToTensor(), self.normalize])
        )
        with self.accelerator.autocast():
            batches = DataLoader(dataset, 32, **LOADER_OPTIONS)
            is_correct = torch.cat([model.eval()(x.to(DEVICE)).argmax(1).cpu() == target for x, target in batches])
        return 100 * is_correct.float().mean().item()


def train_configuration(name, table_path, phases, *, is_paper):
    """Train one configuration of Table I through `phases` of (epochs, lr, head lr). Return its validation accuracy."""
    torch.manual_seed(0)
    kind, _, backbone_name = name.partition("_")
    experiment = Experiment(table_path, backbone_name, is_paper=is_paper)

    def train_network(streams, level, is_joined=False):
        channel_count = 512 if backbone_name == "vgg16" else 2048
        model = Model(streams, channel_count, len(experiment.list_classes(level)), has_paper_head=is_paper)
        for index, (epoch_count, *learning_rates) in enumerate(phases):
            experiment.train_phase(
                model, experiment.create_loader(level, epoch_count, (is_joined, index)), *learning_rates
            )
        return model

    if kind == "cfbcnn":
        streams = [train_network([create_backbone(backbone_name)], level).streams[0] for level in ("coarse", "fine")]
    else:
        streams = [create_backbone(backbone_name) for _ in range(1 if kind == "linear" else 2)]
    return experiment.compute_accuracy(train_network(streams, "fine", is_joined=kind == "cfbcnn"))


def train_table_one(table_path, epoch_count):
    phases = [(int(epoch_count), 0, 1e-3), (int(epoch_count) // 2, 2e-5, 1e-4)]
    return {name: train_configuration(name, table_path, phases, is_paper=True) for name in TABLE_ONE}


def train_all_layers(table_path, name, epoch_count, lr):
    return train_configuration(name, table_path, [(int(epoch_count), float(lr), 1e-3)], is_paper=False)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
