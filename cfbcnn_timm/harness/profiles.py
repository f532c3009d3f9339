"""A profile: one JSON file with the costs of several configurations, measured together."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..training.recipes import STEP_LIST_FIELDS, Recipe
from .records import Record, ResourceUsage, StoredResult, StrictModel

LAYER_FIELDS = ("linear_hidden", "bilinear_hidden", "spatial_hidden", "descriptor_size", "pretrained")


def _describe_layers(steps: dict[str, Any]) -> list[Any]:
    """Return the values of a stored recipe that determine a model's layers, and which are shared or trainable."""
    stage_counts = [max([0, *(step.get("stages", 0) for step in steps.get(name, ()))]) for name in STEP_LIST_FIELDS]
    return stage_counts + [steps.get(name, getattr(Recipe, name)) for name in LAYER_FIELDS]


class Quartiles(StrictModel):
    lower: PositiveFloat
    median: PositiveFloat
    upper: PositiveFloat


class ModelCost(StrictModel):
    parameters: PositiveInt
    flops: PositiveInt  # of one image's forward pass
    peak_memory_mib: NonNegativeInt  # of the worst device, in training
    train_images_per_s: Quartiles  # over all devices
    infer_images_per_s: Quartiles
    latency_ms: Quartiles  # of one image on one device
    scaling_efficiency: PositiveFloat | None  # training throughput per device, over that of one device alone


class ConfigurationCosts(StrictModel):
    """None stands for a model that does not fit in memory."""

    recipe: ModelCost | None  # the model that the recipe makes, training what the recipe trains
    paper: ModelCost | None  # the paper's model: its head, nothing shared, every layer training


class Profile(StoredResult):
    directory_name: ClassVar[str] = "profiles"

    format_version: Literal[1, 2] = 2  # 2 added steps and fastest_fraction
    key: str  # a hash of everything that the costs depend on
    command: str
    dataset: str  # which gives the class count
    class_count: PositiveInt
    recipe: str
    steps: dict[str, Any] | None = None  # the recipe in full, as in a record
    image_size: PositiveInt
    batch_size: PositiveInt  # for each device
    round_count: PositiveInt
    fastest_fraction: float = Field(1.0, gt=0, le=1)  # of each operation's calls, over which the quartiles are taken
    device: str
    precision: str
    world_size: PositiveInt
    commit: str
    versions: dict[str, str]
    configurations: dict[str, ConfigurationCosts]

    def get_name_parts(self) -> tuple[str, ...]:
        return self.dataset, self.recipe, f"{self.image_size}px", f"batch{self.batch_size}", self.key[:8]

    def find_cost(self, record: Record) -> ModelCost | None:
        """Return the cost of the model that `record` trained, if this profile measured the same layers."""
        costs = self.configurations.get(record.config)
        if not costs or (self.class_count, self.image_size) != (record.model["num_classes"], record.image_size):
            return None
        if self.steps is None:  # version 1 has only the recipe's name
            return costs.recipe if self.recipe == record.recipe else None
        return costs.recipe if _describe_layers(self.steps) == _describe_layers(record.steps) else None

    def summarize_cost(self, cost: ModelCost | None) -> ResourceUsage | None:
        """Return the medians of `cost`, as a record stores them."""
        if cost is None:
            return None
        return ResourceUsage(
            parameters=cost.parameters,
            peak_memory_mib=cost.peak_memory_mib,
            train_images_per_s=cost.train_images_per_s.median,
            infer_images_per_s=cost.infer_images_per_s.median,
            batch_size=self.batch_size,
            devices=self.world_size,
        )
