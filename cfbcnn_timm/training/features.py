"""Splits a network into frozen and trainable stages, so that the frozen ones run once for each view."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import tensor_cache
from ..data.augmentation import Normalization
from ..data.sampling import AugmentedViews
from ..data.tensor_cache import TensorCache
from ..data.tensor_store import BatchSource, TensorStore
from ..models.attended_crop import AttendedCrop, crop_images
from ..models.freezing import optimize_for_inference
from ..models.fused_head import compute_head_logits
from ..models.network import Network, align_feature_maps
from ..models.registry import DEFAULT_ARGUMENTS
from ..runtime.devices import get_inference_batch_size
from ..runtime.distributed import DistributedContext
from ..runtime.hashing import compute_hash, hash_weights
from .cuda_graph import run_concurrently

# With the weights, these arguments determine the function that a network computes.
ARCHITECTURE_ARGUMENTS = [
    "backbones",
    "input_stats",
    "img_size",
    "pooling",
    "descriptor_size",
    "drop_path_rate",
    "weighting",
    "append_pooled",
    "locator",
]
GPU_BYTES_PER_PIXEL = 4096  # of total memory, for each pixel of a frozen batch: VGG's activations take a tenth of it


def describe_architecture(network: Network) -> dict[str, Any]:
    arguments = network._model_args
    if len(network.streams) == 1 and not network.descriptor.layout.readout_indices:  # these then have no effect
        arguments |= {name: DEFAULT_ARGUMENTS[name] for name in ("weighting", "append_pooled")}
    return {name: arguments.get(name) for name in ARCHITECTURE_ARGUMENTS}


def split_stream(network: Network, stream_index: int, stage_count: int) -> tuple[nn.Sequential, nn.Sequential]:
    """Return the frozen stages of a stream, and its last `stage_count` stages."""
    stages = network.get_stages(stream_index)
    boundary = max(0, len(stages) - stage_count)
    return nn.Sequential(*stages[:boundary]), nn.Sequential(*stages[boundary:])


def get_frozen_batch_size(context: DistributedContext, size: tuple[int, int]) -> int:
    """Return the image count of a frozen forward pass: on a GPU, a power of two that suits its memory."""
    if context.device.type != "cuda":
        return get_inference_batch_size(context.device)
    return 2 ** int(np.clip(math.log2(context.memory_bytes / GPU_BYTES_PER_PIXEL / math.prod(size)), 0, 9))


class TrainableStages(nn.Module):
    """The last `stage_count` stages of each stream, the descriptor and the head. The modules are not copied."""

    def __init__(self, network: Network, stage_count: int) -> None:
        super().__init__()
        self.streams = nn.ModuleList(split_stream(network, i, stage_count)[1] for i in range(len(network.streams)))
        self.descriptor, self.head = network.descriptor, network.head
        self.overlap_streams = False

    def extract_features(self, inputs: list[Tensor]) -> Tensor:
        if self.overlap_streams:
            return align_feature_maps(run_concurrently(list(self.streams), inputs))
        return align_feature_maps([stream(x) for stream, x in zip(self.streams, inputs, strict=True)])

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """Each stream's frozen features -> logits (batch, classes)."""
        return compute_head_logits(self.descriptor, self.head, self.extract_features(inputs))


class FrozenFeatureExtractor:
    """The frozen stages of one stream. `key` is equal for all streams, of any network, that compute one function."""

    def __init__(self, network: Network, stream_index: int, stage_count: int, context: DistributedContext) -> None:
        self.stages, self.context = split_stream(network, stream_index, stage_count)[0], context
        stats, backbone = network.input_stats[stream_index], network.backbones[stream_index]
        self.normalization = Normalization(stats, context.device, context.dtype)
        weight_hashes = hash_weights(network.crop), hash_weights(self.stages)
        self.key = compute_hash(backbone, network.img_size, stats, weight_hashes, context.precision)

    @cached_property
    def optimized_stages(self) -> nn.Module:
        return optimize_for_inference(self.stages, self.context.device, self.context.dtype)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """(batch, 3, height, width) in [0, 255] -> (batch, height, width, channels), or a ViT's tokens."""
        batches = images.split(get_frozen_batch_size(self.context, (images.shape[2], images.shape[3])))
        outputs = [self.optimized_stages(self.normalization(batch)) for batch in batches]
        x = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return x.permute(0, 2, 3, 1) if x.ndim == 4 else x


class FrozenFeatures:
    """The inputs of `TrainableStages`. Streams with equal frozen stages share one forward pass."""

    def __init__(self, network: Network, stage_count: int, context: DistributedContext) -> None:
        extractors = [FrozenFeatureExtractor(network, i, stage_count, context) for i in range(len(network.streams))]
        self.stream_keys = [extractor.key for extractor in extractors]
        self.extractors = {extractor.key: extractor for extractor in extractors}
        self.context = context
        self.stores: dict[str, TensorStore] = {}
        self.crop, self.normalization = network.crop, extractors[-1].normalization

    @cached_property
    def optimized_crop(self) -> AttendedCrop | nn.Identity:
        return optimize_for_inference(self.crop, self.context.device, self.context.dtype)

    @torch.no_grad()
    def crop_images(self, images: Tensor) -> Tensor:
        """(batch, 3, height, width) in [0, 255] -> the extractors' input, in the same range."""
        if not isinstance(crop := self.optimized_crop, AttendedCrop):
            return images
        return crop_images(images, crop.find_boxes(self.normalization(images)))

    def extract_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        images = self.crop_images(images)
        return tuple(extract(images) for extract in self.extractors.values())

    def count_cacheable_views(self, view_count: int, image_count: int, size: tuple[int, int]) -> int:
        """Return `view_count`, reduced to at least 1 so that the cached features fit in `MAX_CACHE_BYTES`."""
        image = self.crop_images(torch.zeros(1, 3, *size, device=self.context.device))
        row_bytes = max((extract(image).nbytes for extract in self.extractors.values() if extract.stages), default=1)
        return int(np.clip(tensor_cache.MAX_CACHE_BYTES // (row_bytes * image_count), 1, view_count))

    def cache_features(self, views: AugmentedViews, cache: TensorCache) -> None:
        """Store the features of all of `views`, so that `iterate_batches` reads them instead of computing them."""

        def create_source(extract: Callable[[Tensor], Tensor]) -> BatchSource:
            return lambda batches: map(extract, map(self.crop_images, views.iterate_batches(batches)))

        if all(extractor.stages for extractor in self.extractors.values()):
            for key, extractor in self.extractors.items():
                self.stores[key] = cache.get_store(
                    compute_hash(views.key, key),
                    len(views.image_indices),
                    create_source(extractor),
                    batch_size=get_frozen_batch_size(self.context, views.size),
                    description="frozen stages",
                )

    def arrange_inputs(self, outputs: tuple[Tensor, ...]) -> list[Tensor]:
        """An output of each extractor -> (batch, channels, height, width), or tokens, for each stream."""
        inputs = {
            key: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for key, x in zip(self.extractors, outputs, strict=True)
        }
        return [inputs[key] for key in self.stream_keys]

    def iterate_batches(self, views: AugmentedViews, batches: list[np.ndarray]) -> Iterator[list[Tensor]]:
        if self.stores:
            sources = [store.iterate_batches(batches) for store in self.stores.values()]
            yield from map(self.arrange_inputs, zip(*sources, strict=True))
            return
        # Consecutive batches are augmented and pass the frozen stages together.
        group_size = max(1, get_frozen_batch_size(self.context, views.size) // len(batches[0]))
        groups = list(batched(batches, group_size))
        for group, images in zip(groups, views.iterate_batches(list(map(np.concatenate, groups))), strict=True):
            outputs = [x.split(list(map(len, group))) for x in self.extract_outputs(images)]
            yield from map(self.arrange_inputs, zip(*outputs, strict=True))


def extract_descriptors(
    network: Network,
    stage_count: int,
    features: FrozenFeatures,
    views: AugmentedViews,
    rows: np.ndarray,
    cache: TensorCache,
    description: str,
) -> TensorStore:
    """Return the descriptors of `rows` of `views`. `features` must end before the last `stage_count` stages."""
    context, stages = cache.context, TrainableStages(network, stage_count)
    del stages.head
    key = compute_hash(views.key, features.stream_keys, rows, hash_weights(stages), describe_architecture(network))
    stages = optimize_for_inference(stages, context.device, context.dtype)
    batch_size = get_frozen_batch_size(context, views.size)

    @torch.no_grad()
    def compute_descriptors(batches: list[np.ndarray]) -> Iterator[Tensor]:
        for inputs in features.iterate_batches(views, [rows[indices] for indices in batches]):
            parts = zip(*(x.split(batch_size) for x in inputs), strict=True)
            yield torch.cat([stages.descriptor(stages.extract_features(list(part))) for part in parts])

    template = torch.empty(network.descriptor.size, dtype=context.dtype, device=context.device)
    return cache.get_store(
        key, len(rows), compute_descriptors, batch_size=batch_size, description=description, row_template=template
    )
