"""Export to ONNX with int8 streams, calibrated and validated on real images."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..data.decoding import decode_images
from ..runtime.batching import split_into_batches
from ..runtime.errors import UserError, raise_validation_errors
from ..runtime.files import write_atomically
from .image_inputs import Paths, find_image_files
from .onnx_export import export, run_onnx_model, suppress_log_warnings, validate_export_path
from .predictor import Model, resolve_network

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 16, 400
MIN_AGREEMENT = 0.9
BATCH_SIZE = 8


def export_int8(model: Model, onnx: str | Path, photos: Paths) -> float:
    """Like `export`, with int8 streams. Half of `photos` calibrate the activations, and half validate the result.

    Returns:
        The fraction of validation images on which the prediction equals the fp32 model's.

    Raises:
        UserError: If an argument or an image is invalid, or the fraction is below 0.9. No file is written.
    """
    path = validate_export_path(onnx)
    network = resolve_network(model)
    files = list(find_image_files(photos, "photos"))
    indices = np.random.default_rng(0).permutation(len(files))[:MAX_IMAGE_COUNT]
    sources = [(files[index], files[index]) for index in indices]
    pixels, errors = decode_images(sources, network.img_size, network.config.resize_mode)
    raise_validation_errors(sorted(filter(None, errors)))
    if len(pixels) < MIN_IMAGE_COUNT:
        raise UserError(f"int8 export needs at least {MIN_IMAGE_COUNT} images in photos, got {len(pixels)}")
    calibration_batches = split_into_batches(pixels[::2].numpy(), BATCH_SIZE)
    validation_batches = split_into_batches(pixels[1::2].numpy(), BATCH_SIZE)
    with tempfile.TemporaryDirectory() as temporary_directory, write_atomically(path) as int8_path:
        fp32_path = Path(temporary_directory, "fp32.onnx")
        export(network, fp32_path)
        _quantize_model(fp32_path, int8_path, calibration_batches)
        expected, actual = (run_onnx_model(file, validation_batches).argmax(1) for file in (fp32_path, int8_path))
        agreement = float(np.mean(actual == expected))
        if agreement < MIN_AGREEMENT:
            raise UserError(f"int8 changes the prediction on {1 - agreement:.0%} of the images; export in fp32")
    return agreement


class CalibrationDataReader:
    def __init__(self, batches: list[np.ndarray]) -> None:
        self.feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _quantize_model(source_path: Path, output_path: Path, batches: list[np.ndarray]) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    model: Any = onnx.load(source_path)
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    nodes = list(model.graph.node)
    # The nodes up to the attended crop belong to the locator, and must not decide how the streams are quantized.
    nodes = nodes[max((i for i, node in enumerate(nodes) if node.op_type == "GridSample"), default=0) :]
    conv_weight_count, matmul_weight_count = (
        sum(sizes.get(node.input[1], 0) for node in nodes if node.op_type == op_type) for op_type in ("Conv", "MatMul")
    )
    del model.graph.value_info[:]  # the quantizer transposes weights, and would find their recorded shapes wrong
    with suppress_log_warnings():
        if (
            matmul_weight_count > conv_weight_count
        ):  # ConvNeXts and ViTs, whose activations have outliers that no fixed range suits
            quantize_dynamic(model, output_path, ["MatMul"], per_channel=True)
        else:
            names = _find_stream_nodes(nodes)
            options = {"per_channel": True, "activation_type": QuantType.QUInt8, "nodes_to_quantize": names}
            # Each range is the mean of the batches' own, so that one outlier image does not widen it.
            options["extra_options"] = {"CalibMovingAverage": True}
            quantize_static(model, output_path, CalibrationDataReader(batches), **options)


def _find_stream_nodes(nodes: list[Any]) -> list[str]:
    """Return the nodes that feed a convolution. A stream's last layer stays fp32: the signed root amplifies errors."""
    names, required_inputs = [], set[str]()
    for node in reversed(nodes):
        feeds_convolution = not required_inputs.isdisjoint(node.output)
        if feeds_convolution and node.op_type in ("Conv", "Relu", "Add", "MaxPool", "Concat"):
            names.append(node.name)
        if feeds_convolution or node.op_type == "Conv":
            required_inputs.update(node.input)
    return names
