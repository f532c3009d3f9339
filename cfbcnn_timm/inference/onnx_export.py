"""Export to ONNX, with the labels and the preprocessing."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.class_statistics import compute_similarities
from ..models.embedding import Embedding
from ..models.freezing import fold_batch_norms
from ..models.network import Network
from ..runtime.errors import UserError
from ..runtime.files import write_atomically
from ..runtime.validation import RESIZE_MODES, validate_path
from .predictor import Model, get_hierarchy, reset_autograd_modes, resolve_network

MAX_PROBABILITY_DIFFERENCE = 1e-3  # between torch and onnxruntime
MAX_WEIGHT_BYTES = 2**31  # protobuf's limit on a message
# The steps of `decode_image`, in order, and the format of its result.
PREPROCESSING_STEPS = {
    "decode": "first frame at full size, ignoring the color profile",
    "orientation": "apply the EXIF orientation",
    "bit_depth": "keep the high 8 bits of each sample",
    "transparency": "composite over white",
    "colour": "RGB",
    "resize": "bicubic, whole image",
    "resampling": "Pillow's Image.Resampling.BICUBIC, which antialiases; no crop, aspect ratio not preserved",
    "layout": "NHWC",
    "type": "uint8",
    "normalization": "part of the graph",
}
CROP_STEPS = {
    "resize": "bicubic, keeping the aspect ratio, to just cover floor(size / crop_pct); then crop the center to size",
    "resampling": "Pillow's Image.Resampling.BICUBIC, rounded as in timm's crop_mode='center'",
}


class OnnxExportWrapper(nn.Module):
    """uint8 RGB (batch, height, width, 3) -> probabilities (batch, classes). Normalization is part of the graph.

    If the model has a threshold, the second output is the Boolean `is_unknown` (batch).
    """

    class_embeddings: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = fold_batch_norms(network).cpu().to(memory_format=torch.contiguous_format)
        for name, values in zip(("mean", "std"), network.input_stats[-1], strict=True):
            self.register_buffer(name, 255 * torch.tensor(values, dtype=torch.float32)[:, None, None])
        statistics, self.embedding = network.get_class_statistics(), Embedding(network.head_hidden_size)
        self.unknown_threshold = statistics.unknown_threshold if statistics else None
        self.register_buffer("class_embeddings", statistics.compute_class_embeddings() if statistics else None)
        self.output_names = ["probabilities"] if self.unknown_threshold is None else ["probabilities", "is_unknown"]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.network.forward_features(
            (images.float().permute(0, 3, 1, 2).contiguous() - self.mean) / self.std
        )
        x = self.network.forward_head(features, pre_logits=True)
        probabilities = self.network.head.fc(x).softmax(1)
        if self.unknown_threshold is None:
            return (probabilities,)
        return probabilities, compute_similarities(self.embedding(x), self.class_embeddings) < self.unknown_threshold


def validate_export_path(onnx: str | Path) -> Path:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("export needs the onnx extra: pip install onnx onnxruntime onnxscript")
    path = Path(validate_path("onnx", onnx))
    if os.path.lexists(path):
        raise UserError(f"{path} exists; remove it or choose another path")
    return path


@contextmanager
def suppress_log_warnings() -> Iterator[None]:
    """Drop log records below ERROR. The exporter and the quantizer log advice that does not apply to these models."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(previous_level)


def run_onnx_model(onnx: Path, batches: list[np.ndarray]) -> np.ndarray:
    """uint8 batches (batch, height, width, 3) -> onnxruntime's probabilities (all their images, classes)."""
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": batch})[0] for batch in batches])


@reset_autograd_modes(torch.device("cpu"))
def export(model: Model, onnx: str | Path) -> float:
    """Write `model`, a model directory or a network, to the new ONNX file `onnx`.

    Returns:
        The largest difference between a probability from onnxruntime and from torch.

    Raises:
        UserError: If an argument is invalid, or the difference exceeds 0.001. No file is written.
    """
    path = validate_export_path(onnx)
    network = resolve_network(model)
    hierarchy = get_hierarchy(network)
    weight_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
    if weight_bytes >= MAX_WEIGHT_BYTES:
        raise UserError(
            f"an ONNX file holds at most 2 GiB and the model has {weight_bytes / 2**30:.1f}; use @grouped pooling"
        )
    wrapper, size = OnnxExportWrapper(network).eval(), network.img_size
    # Smooth color patches: white noise would give every probe image nearly the same output.
    patches = torch.rand(4, 3, 8, 8, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    probe = (255 * F.interpolate(patches, size, mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous()

    with suppress_log_warnings(), warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):  # about calls inside the exporter
            warnings.simplefilter("ignore", category)
        try:
            program = torch.onnx.export(
                wrapper,
                (probe[:2],),
                input_names=["images"],
                output_names=wrapper.output_names,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    preprocessing: dict[str, object] = {"size": size, **PREPROCESSING_STEPS}
    if network.config.resize_mode == "crop":
        preprocessing |= {**CROP_STEPS, "crop_pct": RESIZE_MODES["crop"]["crop_pct"]}
    metadata = {"labels": hierarchy.fine, "coarse_labels": hierarchy.coarse, "preprocessing": preprocessing}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})

    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
        actual = run_onnx_model(temporary_path, [batch.numpy() for batch in probe.split([1, 3])])
        difference = float(np.abs(actual - wrapper(probe)[0].numpy()).max())
        if not difference <= MAX_PROBABILITY_DIFFERENCE:
            raise UserError(f"onnxruntime differs from torch by {difference:.2g}, so {path} was not written")
    return difference
