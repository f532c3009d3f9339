"""The state of a recipe step as one safetensors file, which a background thread replaces atomically."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..runtime.errors import UserError
from ..runtime.files import write_atomically

FORMAT_VERSION = 1
# The key in the file's metadata of each field that is not made of tensors.
METADATA_KEYS = {
    "epoch_count": "epochs",
    "is_finished": "finished",
    "scaler_state": "scaler",
    "durations_seconds": "costs",
    "metrics": "metrics",
}


@dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    optimizer_state: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # empty once the step is finished
    epoch_count: int = 0
    is_finished: bool = False
    scaler_state: dict[str, Any] = field(default_factory=dict)
    durations_seconds: dict[str, float] = field(default_factory=dict)  # of the step and of the stores that it needs
    metrics: list[dict[str, float]] = field(default_factory=list)  # of each finished epoch

    @classmethod
    def load_file(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        except (OSError, SafetensorError) as error:
            raise UserError(f"the checkpoint {path} is corrupt ({error}); delete it to repeat that step") from error
        if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
            raise UserError(f"the checkpoint {path} has format version {version}; upgrade cfbcnn-timm to open it")
        values = json.loads(metadata["facts"])
        checkpoint = cls({}, **{name: values[key] for name, key in METADATA_KEYS.items() if key in values})
        for name, tensor in tensors.items():
            prefix, *keys = name.split("/")
            if prefix == "weights":
                checkpoint.weights[keys[0]] = tensor
            else:
                checkpoint.optimizer_state.setdefault(int(keys[0]), {})[keys[1]] = tensor
        return checkpoint


class CheckpointWriter:
    """Writes one checkpoint at a time. The error of a failed write is raised by the next call."""

    def __init__(self) -> None:
        self.pending_path: Path | None = None
        self.future: Future[None] | None = None

    def submit_checkpoint(self, checkpoint: Checkpoint, path: Path) -> None:
        """Copy `checkpoint` on its device, and return while the copy is written."""
        self.wait_for_write()
        tensors = {f"weights/{name}": tensor for name, tensor in checkpoint.weights.items()}
        for index, state in checkpoint.optimizer_state.items():
            tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in state.items()}
        tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        values = json.dumps({key: getattr(checkpoint, name) for name, key in METADATA_KEYS.items()})

        def write_file() -> None:
            with write_atomically(path) as temporary_path:
                host_tensors = {name: tensors.pop(name).cpu() for name in list(tensors)}
                save_file(host_tensors, temporary_path, {"format_version": str(FORMAT_VERSION), "facts": values})

        executor = ThreadPoolExecutor(1)
        self.pending_path, self.future = path, executor.submit(write_file)
        executor.shutdown(wait=False)

    def has_checkpoint(self, path: Path) -> bool:
        if path == self.pending_path:
            self.wait_for_write()
        return path.exists()

    def wait_for_write(self) -> None:
        future, self.future = self.future, None
        if future:
            future.result()
