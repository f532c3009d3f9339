"""A network optimized once for inference. Prediction, evaluation, validation and profiling share it."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.utils import unwrap_model
from torch import Tensor

from ..data.augmentation import Normalization
from ..data.decoding import ImageSource, decode_images
from ..data.hierarchy import Hierarchy
from ..models.class_statistics import compute_similarities
from ..models.embedding import Embedding
from ..models.freezing import optimize_for_inference
from ..models.network import Network
from ..models.serialization import load
from ..runtime.devices import (
    PRECISIONS,
    configure_allocator,
    configure_backends,
    get_default_device,
    get_inference_batch_size,
    map_and_trim_heap,
    resolve_precision,
)
from ..runtime.errors import UserError, raise_validation_errors
from ..runtime.validation import validate_argument, validate_path
from .image_inputs import iterate_images
from .predictions import Prediction, select_classes

Model = str | Path | Network

# cuDNN's flags are process-wide, and fused layers repack their weights in place. One pass already uses every core.
_inference_lock = threading.RLock()


@contextmanager
def reset_autograd_modes(device: torch.device) -> Iterator[None]:
    """Disable gradients, and the caller's inference mode and autocast, and exclude other threads."""
    with (
        _inference_lock,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        configure_backends(),
    ):
        yield


def resolve_network(model: Model) -> Network:
    """Return the fp32 RGB classifier that `model` is or names. A network of another dtype is copied."""
    network = load(validate_path("model", model)) if isinstance(model, str | os.PathLike) else unwrap_model(model)
    if not isinstance(network, Network):
        raise UserError(f"model must be a model directory or a cfbcnn-timm network, got {type(model).__name__}")
    if network.in_chans != 3:
        raise UserError(f"images are decoded as RGB, so the model must have in_chans=3, got {network.in_chans}")
    if not network.global_pool:
        raise UserError("the model has global_pool='', so it returns feature maps instead of logits")
    if any(parameter.is_meta for parameter in network.parameters()):
        raise UserError("the model is on the meta device, so it has no weights")
    if any(parameter.dtype != torch.float32 for parameter in network.parameters()):
        return copy.deepcopy(network).float()
    return network


def get_hierarchy(network: Network) -> Hierarchy:
    """Return the class names of `network`, or raise `UserError` if it has none that match its outputs."""
    try:
        hierarchy = Hierarchy(**network.hierarchy or {})
        if {len(hierarchy.fine), len(hierarchy.coarse), len(hierarchy.paths)} == {network.num_classes}:
            return hierarchy
    except TypeError:
        pass
    raise UserError("the model has no class names; call its `set_class_names`, and save it again")


class Predictor:
    """An optimized copy of a model, with its hierarchy and its preprocessing. Several threads may call one.

    Args:
        model: A model directory or a network.
        device: By default a GPU, if there is one.
        precision: auto (fp32), fp32, bf16 or fp16.

    Raises:
        UserError: If the model or an argument is invalid.
    """

    def __init__(self, model: Model, *, device: torch.device | str | None = None, precision: str = "auto") -> None:
        configure_allocator()
        self.device = get_default_device() if device is None else torch.device(validate_argument("device", device))
        # bf16 changes probabilities by up to 0.02, so `auto` does not select it for inference.
        dtype = PRECISIONS["fp32" if precision == "auto" else resolve_precision(precision, self.device)]
        with reset_autograd_modes(self.device):
            network = resolve_network(model)
            statistics = network.get_class_statistics()
            self.unknown_threshold = statistics.unknown_threshold if statistics else None
            self.class_embeddings = statistics.compute_class_embeddings() if statistics else torch.empty(0)
            self.network = optimize_for_inference(network, self.device, dtype)
            self.network.adapters.to(dtype)
            self.network.class_statistics = None
            self.embedding = Embedding(network.head_hidden_size).to(self.device)
            self.normalization = Normalization(self.network.input_stats[-1], self.device, dtype)
        self.image_size: tuple[int, int] = self.network.img_size
        self.resize_mode = self.network.config.resize_mode
        self.batch_size = 4 * get_inference_batch_size(self.device)  # the head's weights are read once per batch

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return get_hierarchy(self.network)

    def predict(self, images: Any, top_k: int = 1, min_confidence: float = 0.0) -> list[Prediction]:
        """Classify images.

        Args:
            images: One or many of: a path, a directory, bytes, a PIL image, an array or a tensor, which may be a batch.
            top_k: The number of fine classes in `Prediction.top`.
            min_confidence: The fine probability below which only the most probable coarse class is given.

        Returns:
            A `Prediction` for each image, in order. That of an unreadable image has an `error`.

        Raises:
            UserError: If an argument is invalid, or the model has no class names.
        """
        return list(self.iterate_predictions(images, top_k, min_confidence))

    def iterate_predictions(self, images: Any, top_k: int = 1, min_confidence: float = 0.0) -> Iterator[Prediction]:
        """Like `predict`, with one batch in memory at a time."""
        top_k, min_confidence = validate_argument("top_k", top_k), validate_argument("min_confidence", min_confidence)
        hierarchy, threshold = self.hierarchy, self.unknown_threshold

        def predict_batch(batch: Sequence[tuple[str, ImageSource]]) -> Iterator[Prediction]:
            pixels, errors = decode_images(batch, self.image_size, self.resize_mode)
            flags: list[bool | None] = [None] * len(batch)
            if all(errors):
                logits = torch.zeros(len(batch), len(hierarchy.fine))
            elif threshold is None:
                logits = self.compute_logits(pixels)
            else:
                logits, embeddings = self.compute_outputs(pixels)
                with reset_autograd_modes(embeddings.device):
                    flags = (compute_similarities(embeddings, self.class_embeddings) < threshold).tolist()
            results = select_classes(compute_probabilities(logits), hierarchy, top_k, min_confidence)
            for (_, source), error, result, flag in zip(batch, errors, results, flags, strict=True):
                path = source if isinstance(source, str) else None
                yield Prediction(path, error=error) if error else Prediction(path, *result, is_unknown=flag)

        return chain.from_iterable(map(predict_batch, batched(iterate_images(images), self.batch_size)))

    def embed(self, images: Any) -> np.ndarray:
        """Return fp32 (image count, at most 1,024), of unit length, for `images` as `predict` takes them.

        Raises:
            UserError: If an image is invalid or unreadable.
        """

        def embed_batch(batch: Sequence[tuple[str, ImageSource]]) -> np.ndarray:
            pixels, errors = decode_images(batch, self.image_size, self.resize_mode)
            raise_validation_errors(list(filter(None, errors)))
            return self.compute_outputs(pixels)[1].contiguous().numpy()

        embeddings = map_and_trim_heap(embed_batch, batched(iterate_images(images), self.batch_size))
        return np.concatenate([np.empty((0, self.embedding.size), np.float32), *embeddings])

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """uint8 (batch, height, width, 3) -> the network's input."""
        return self.normalization(pixels.to(self.device).permute(0, 3, 1, 2))

    def extract_features(self, pixels: Tensor) -> Tensor:
        """uint8 (batch, height, width, 3) -> all streams' features (batch, channels, grid height, grid width)."""
        return self.network.forward_features(self.normalize_pixels(pixels)).float()

    def map_features(self, function: Callable[[Tensor], Tensor], pixels: Tensor, batch_size: int) -> Tensor:
        """Return the concatenated results of `function` on the features of each `batch_size` images, on the CPU."""
        results = []
        with reset_autograd_modes(self.device):
            for batch in pixels.split(batch_size):
                features = list(map(self.extract_features, batch.split(get_inference_batch_size(self.device))))
                results.append(function(features[0] if len(features) == 1 else torch.cat(features)))
            return torch.cat(results).cpu()

    def compute_logits(self, pixels: Tensor) -> Tensor:
        """uint8 (batch, height, width, 3) -> fp32 logits (batch, classes)."""
        return self.map_features(self.network.forward_head, pixels, self.batch_size)

    def compute_classifier_inputs(self, pixels: Tensor) -> Tensor:
        """uint8 (batch, height, width, 3) -> fp32 (batch, head_hidden_size)."""
        return self.map_features(partial(self.network.forward_head, pre_logits=True), pixels, self.batch_size // 4)

    def compute_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 (batch, height, width, 3) -> fp32 logits (batch, classes) and embeddings (batch, embedding size)."""

        def run_head(features: Tensor) -> Tensor:
            x = self.network.forward_head(features, pre_logits=True)
            return torch.cat([self.network.head.fc(x), self.embedding(x)], dim=1)

        outputs, size = self.map_features(run_head, pixels, self.batch_size // 4), self.embedding.size
        return outputs[:, :-size], outputs[:, -size:]


def compute_probabilities(logits: Tensor) -> Tensor:
    """Return the softmax of `logits` (..., classes), or raise `UserError` if any of them is not finite."""
    if not logits.isfinite().all():
        raise UserError(
            "the model's logits are not finite; if precision='fp32' does not fix it, the weights are corrupt"
        )
    return logits.softmax(-1)
