"""Grad-CAM heatmaps of each stream."""

import os
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..data.decoding import decode_image
from ..data.hierarchy import get_level_names
from ..models.attended_crop import CROP_REDUCTION, AttendedCrop, crop_images, get_crop_reduction
from ..runtime.errors import UserError, raise_validation_errors
from ..runtime.files import write_atomically
from ..runtime.validation import validate_path
from .captions import render_caption
from .image_inputs import Paths, find_image_files
from .predictor import Model, Predictor, compute_probabilities, reset_autograd_modes

PANEL_SIZE = 336
PANEL_GAP = 4


def compute_grad_cam(predictor: Predictor, pixels: Tensor) -> tuple[int, float, list[Tensor]]:
    """uint8 (height, width, 3) -> the predicted label, its probability, and each stream's heatmap on its grid.

    A stream's channels are weighted by the mean gradient of the predicted class's logit. Weighting each location
    by its own gradient would give both streams the same map, since a bilinear score is symmetric in them.
    Covariance pooling has no such symmetry, and its mean gradient is 0, so there each location has its own gradient.
    """
    network = predictor.network
    with reset_autograd_modes(predictor.device), torch.enable_grad():
        features = predictor.extract_features(pixels[None]).requires_grad_()
        logits = network.forward_head(features)[0]
        (gradient,) = torch.autograd.grad(logits.max(), features)
    layout = network.descriptor.layout
    maps, weights, _ = layout.split_features(features.detach().cpu())
    weights = torch.ones(()) if weights is None else weights
    heatmaps = []
    for x, dx in zip(maps, layout.split_features(gradient.cpu()).maps, strict=True):
        if getattr(network.descriptor, "is_covariance", False):
            heatmap = ((x - (x * weights).mean(2, True)) * dx).sum(1).relu().sqrt()
        else:
            heatmap = (x * dx.mean(2, True) * weights).sum(1)
        # The L2 norm makes a map sum to about 0, so only its variation is meaningful.
        heatmap = heatmap.view(features.shape[2:]) - heatmap.min()
        heatmaps.append(heatmap / heatmap.max().clamp_min(1e-12))
    return int(logits.argmax()), float(compute_probabilities(logits.detach()).max()), heatmaps


def explain(model: Model, images: Paths, out: str | Path = "explanations", *, precision: str = "auto") -> list[Path]:
    """Write each image beside its streams' heatmaps, as a new PNG file.

    Args:
        model: A model directory or a network.
        images: Paths of files, or of directories to search recursively.
        out: The output directory.
        precision: auto, fp32, bf16 or fp16.

    Returns:
        The paths of the written files.

    Raises:
        UserError: If an argument is invalid or, after the other files are written, if an image is unreadable.
    """
    output_directory = validate_path("out", out)
    files = list(find_image_files(images, "images"))  # listed first, because `out` may be inside `images`
    predictor = Predictor(model, precision=precision)
    hierarchy = predictor.hierarchy
    source_size = PANEL_SIZE * get_crop_reduction(predictor.network.config.locator)
    output_paths, errors = [], []
    for file in files:
        try:
            sizes = predictor.image_size, (source_size, source_size)
            pixels, image = (decode_image(file, size, resize_mode=predictor.resize_mode) for size in sizes)
        except UserError as error:
            errors.append(str(error))
            continue
        label, confidence, heatmaps = compute_grad_cam(predictor, torch.tensor(pixels))
        names = get_level_names(len(heatmaps))
        overview, crop = render_crop(predictor, torch.tensor(pixels), image)
        panels = [(f"{hierarchy.fine[label]}, {confidence:.0%}", overview)]
        panels += [(f"{name} stream", overlay_heatmap(crop, x)) for name, x in zip(names, heatmaps, strict=True)]
        candidates = (
            Path(output_directory, f"{Path(file).stem}.explained{f'-{n}' if n > 1 else ''}.png") for n in count(1)
        )
        output_paths.append(next(path for path in candidates if not os.path.lexists(path)))
        with write_atomically(output_paths[-1]) as temporary_path:
            compose_panels(panels).save(temporary_path, "PNG")
    raise_validation_errors(errors)
    return output_paths


def render_crop(predictor: Predictor, pixels: Tensor, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` with the outline of the region that the streams get from `pixels`, and that region."""
    if not isinstance(module := predictor.network.crop, AttendedCrop):
        return image, image
    with reset_autograd_modes(predictor.device):
        boxes = module.find_boxes(predictor.normalize_pixels(pixels[None])).cpu()
        crop = crop_images(torch.tensor(image).permute(2, 0, 1)[None], boxes)[0].permute(1, 2, 0).round().byte()
    centers, half_lengths = boxes[0].T
    corners = (torch.cat([centers - half_lengths, centers + half_lengths]) + 1) / 2 * (PANEL_SIZE - 1)
    overview = Image.fromarray(image).reduce(CROP_REDUCTION)
    for color, width in (("black", 3), ("white", 2)):
        ImageDraw.Draw(overview).rectangle(corners.tolist(), outline=color, width=width)
    return np.asarray(overview), crop.numpy()


def overlay_heatmap(image: np.ndarray, heatmap: Tensor) -> np.ndarray:
    """Return `image`, darkened where `heatmap` is low."""
    resized = Image.fromarray(heatmap.numpy()).resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.BICUBIC)
    return (image * (0.12 + 0.88 * np.asarray(resized).clip(0, 1)[..., None] ** 2)).astype(np.uint8)


def compose_panels(panels: list[tuple[str, np.ndarray]]) -> Image.Image:
    """Place (caption, pixels) pairs side by side."""
    captions = [render_caption(text, PANEL_SIZE) for text, _ in panels]
    caption_height, stride = max(caption.height for caption in captions), PANEL_SIZE + PANEL_GAP
    canvas = Image.new("RGB", (len(panels) * stride - PANEL_GAP, caption_height + PANEL_SIZE), "white")
    for index, (caption, (_, pixels)) in enumerate(zip(captions, panels, strict=True)):
        canvas.paste(caption, (index * stride, 0))
        canvas.paste(Image.fromarray(pixels), (index * stride, caption_height))
    return canvas
