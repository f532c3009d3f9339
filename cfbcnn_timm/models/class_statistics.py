"""What a model keeps of its training images, to flag unknown images and to be updated without them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..runtime.errors import UserError
from .embedding import Embedding

STATISTICS_FILE = "statistics.safetensors"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ClassStatistics:
    """Statistics of the classifier's input. They hold only for the layers whose hash is `features_hash`."""

    means: Tensor  # fp16 (classes, input size)
    image_counts: list[int]
    part_variances: list[float]  # of the parts that a head fit scales to equal variance
    ridge: float  # the least penalty with which an update refits the head
    features_hash: str
    unknown_threshold: float | None = None  # of `compute_similarities`

    def compute_class_embeddings(self) -> Tensor:
        embedding = Embedding(self.means.shape[1])
        return torch.cat([embedding(means.float()) for means in self.means.split(256)])

    def write_file(self, path: Path) -> None:
        values = {name: value for name, value in vars(self).items() if name != "means"}
        save_file({"means": self.means}, path, {"format_version": str(FORMAT_VERSION), "values": json.dumps(values)})

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata, means = file.metadata() or {}, file.get_tensor("means").clone()
            if (version := metadata["format_version"]) == str(FORMAT_VERSION):
                return cls(means, **json.loads(metadata["values"]))
        except (LookupError, SafetensorError, TypeError, ValueError) as error:
            raise UserError(f"{path} is corrupt ({error}); restore it, or delete it to predict without it") from error
        raise UserError(f"{path} has format version {version}; upgrade cfbcnn-timm to open it")


def compute_similarities(embeddings: Tensor, class_embeddings: Tensor) -> Tensor:
    """Return each image's cosine to the nearest class mean. An image is unknown if that is below the threshold."""
    return (embeddings @ class_embeddings.T).amax(1)
