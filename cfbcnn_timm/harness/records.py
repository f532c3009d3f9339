"""A run's record: one JSON file with all that is needed to repeat the run and compare it."""

import json
import subprocess
from abc import abstractmethod
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..runtime.errors import UserError
from ..runtime.files import write_text
from ..runtime.hashing import compute_hash

RECORDED_PACKAGES = ("cfbcnn-timm", "torch", "timm", "accelerate", "datasets", "pillow", "numpy")
# The `weight_digests` of records up to commit 77d8d82 covered the modules' `repr()`. These name the same weights.
MIGRATED_WEIGHT_HASHES = {
    "421deb49c919e8383b05": "7746ecc80c1d7500136f",  # convnext_tiny.fb_in22k
    "d7050d50aaa43d7bfd09": "39e89f1c398903b7d251",  # inception_v3.tv_in1k
    "d55cb74c04a79479f9d9": "9d410b3abc0049c20494",  # resnet18.tv_in1k
    "e2822f0a3d5dab030b34": "bf66b2138c04eee773b3",  # resnet50.tv_in1k
    "203edbdfc7d54e52e4c8": "907264ba3c37706e9e65",  # vgg16.tv_in1k
    "4ed1452cf7bc5dc3c704": "d181142bdcaa1f38b6e0",  # vit_small_patch14_dinov2.lvd142m
}

Percent = Annotated[float, Field(ge=0, le=100)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StoredResult(StrictModel):
    """A JSON file in the subdirectory `directory_name` of an output directory."""

    directory_name: ClassVar[str]

    @abstractmethod
    def get_name_parts(self) -> tuple[str, ...]: ...

    @property
    def name(self) -> str:
        parts = self.get_name_parts()
        return "_".join("".join(c if c.isalnum() or c in "_+@" else "-" for c in part)[:80] for part in parts)

    def get_path(self, directory: Path) -> Path:
        return directory / self.directory_name / f"{self.name}.json"

    def write_file(self, directory: Path) -> None:
        write_text(self.get_path(directory), self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text") from error
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = f"{'.'.join(map(str, first_error['loc']))} {first_error['msg']}"
            raise UserError(f"{path} is not a valid {cls.__name__.lower()}: {cause}") from error

    @classmethod
    def read_directory(cls, directory: Path) -> list[Self]:
        return [cls.read_file(path) for path in sorted((directory / cls.directory_name).glob("[!.]*.json"))]


class Scores(StrictModel):
    images: int = Field(gt=0)
    fine_top1: Percent
    fine_top5: Percent
    coarse_top1: Percent
    mean_per_class: Percent
    mistakes_leaving_coarse: Percent
    calibration_error: Percent


class Outcomes(StrictModel):
    """A letter for each scored image, and a space between groups of near-duplicates.

    `r` is correct, `s` is wrong within the coarse class, and `x` is outside it.
    """

    siblings: str = Field(pattern=r"^[rsx ]*$")  # of the classes that share their coarse class
    others: str = Field(pattern=r"^[rx ]*$")

    @property
    def all_letters(self) -> str:
        return f"{self.siblings} {self.others}"


class ResourceUsage(StrictModel):
    parameters: int
    peak_memory_mib: int  # of the worst device, in training
    train_images_per_s: float  # over all devices
    infer_images_per_s: float
    batch_size: int  # for each device
    devices: int


class Record(StoredResult):
    directory_name: ClassVar[str] = "records"

    format_version: Literal[1, 2, 3] = 3  # 2 added coarse_level, per_class and outcomes; 3 added the last four fields
    status: Literal["ok", "out_of_memory"]
    key: str  # a hash of everything that the result depends on
    command: str
    config: str
    dataset: str
    split: str
    recipe: str
    seed: int
    image_size: int
    coarse_level: int | None = None
    per_class: int | None = None  # the maximum number of training images per class
    test_time_views: int = 1
    steps: dict[str, Any]  # the recipe in full: epochs, batch sizes, rates and augmentation
    model: dict[str, Any]  # backbone tags, pooling and sharing
    train_images: int
    data_digest: str
    weight_digests: dict[str, str]  # of each backbone's pretrained weights
    device: str
    precision: str
    world_size: int
    commit: str
    versions: dict[str, str]
    validation: Scores | None = None
    test: Scores | None = None
    train_seconds: float | None = None
    paper_cost: ResourceUsage | None = None  # of the paper's model: its head, nothing shared, every layer training
    recipe_cost: ResourceUsage | None = None  # of the model that this recipe made, training what the recipe trains
    outcomes: Outcomes | None = None  # of the test images, or of a fold's validation images
    source_digest: str | None = None  # of the package's code and of the libraries that compute the result
    dataset_digest: str | None = None  # of all images and labels, before any sampling by the seed
    duplicate_images: int | None = None  # copies of training images in the scored split; excluded unless it is named
    temperature: float | None = None  # in the saved model's weights

    @model_validator(mode="after")
    def _validate_results(self) -> Self:
        scores = self.scores
        if self.status == "ok" and not scores:
            raise ValueError("a finished run has scores")
        if scores and self.outcomes:
            letters = self.outcomes.all_letters.replace(" ", "")
            if len(letters) != scores.images or abs(100 * letters.count("r") / len(letters) - scores.fine_top1) > 0.01:
                raise ValueError("the outcomes do not add up to the scores")
        return self

    @property
    def scores(self) -> Scores | None:
        """Of the test images, or of a fold's validation images."""
        return self.test or self.validation

    def get_name_parts(self) -> tuple[str, ...]:
        return self.dataset, self.split, self.recipe, self.config, f"seed{self.seed}", self.key[:8]


def get_package_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in RECORDED_PACKAGES}


@cache
def hash_source() -> str:
    """Hash the package's code and the library versions, so that a run by other code is never reused."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return compute_hash(sources, get_package_versions())


def get_git_commit() -> str:
    """Return the commit of a checkout, or of an installation from git. `+dirty` marks uncommitted changes."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        head, edits = (
            subprocess.run(["git", "-C", root, *arguments], capture_output=True, text=True, check=False).stdout.strip()
            for arguments in (["rev-parse", "HEAD"], ["status", "--porcelain", "--", "cfbcnn_timm"])
        )
        return (head or "unknown") + ("+dirty" if edits else "")
    origin = json.loads(metadata.distribution("cfbcnn-timm").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id", "unknown")
