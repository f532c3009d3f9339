"""Top-1 accuracies that others have published on the official splits of the built-in datasets."""

from typing import NamedTuple

from ..data.sources import grocery


class CitedResult(NamedTuple):
    method: str
    pretraining: str
    image_size: int | None
    source: str
    accuracies: dict[str, float]  # by the dataset's name


CLASS_COUNTS = {grocery.NAME: 81, "cub": 200, "cars": 196, "aircraft": 100}
_DINOV2, _HAWKEYE = "DINOv2, Table 8", "Hawkeye's results.csv"
CITED_RESULTS = (
    CitedResult("B-CNN, VGG", "ImageNet-1k", 448, "arXiv 1504.07889", {"cub": 84.1, "cars": 91.3, "aircraft": 86.9}),
    CitedResult("Compact bilinear", "ImageNet-1k", 448, _HAWKEYE, {"cub": 84.0}),
    CitedResult(
        "iSQRT-COV, ResNet-50",
        "ImageNet-1k",
        448,
        "fast-MPN-COV's README",
        {"cub": 88.1, "cars": 92.8, "aircraft": 90.0},
    ),
    CitedResult("MGE-CNN", "ImageNet-1k", None, _HAWKEYE, {"cub": 89.05}),
    CitedResult("DINOv2-S, linear probe", "LVD-142M", None, _DINOV2, {"cub": 88.1, "cars": 81.6, "aircraft": 74.0}),
    CitedResult("DINOv2-B, linear probe", "LVD-142M", None, _DINOV2, {"cub": 89.6, "cars": 88.2, "aircraft": 79.4}),
    CitedResult("DINOv2-g, linear probe", "LVD-142M", None, _DINOV2, {"cub": 91.6, "cars": 91.4, "aircraft": 87.2}),
    CitedResult(
        "MetaFormer-2", "iNaturalist 2021", None, "MetaFormer's README", {"cub": 92.9, "cars": 95.4, "aircraft": 92.8}
    ),
    CitedResult(
        "Universidad de Antioquia, 2021",
        "",
        None,
        "Its abstract, which does not state the split",
        {grocery.NAME: 86.04},
    ),
)


def find_cited_results(dataset: str, class_count: int) -> list[tuple[CitedResult, float]]:
    """Return each result with its accuracy on `dataset`, or none if `class_count` is that of a subset."""
    results = CITED_RESULTS if CLASS_COUNTS.get(dataset) == class_count else ()
    return [(result, result.accuracies[dataset]) for result in results if dataset in result.accuracies]
