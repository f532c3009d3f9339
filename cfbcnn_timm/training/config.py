"""What to train, and with which options. Every default of `train` and `bench` is defined here or in `harness`."""

from dataclasses import dataclass
from typing import Any

from ..data.hierarchy import Hierarchy
from ..models.attended_crop import get_crop_reduction
from ..models.network import Network
from ..models.pooling import POOLINGS
from ..models.registry import DEFAULT_ARGUMENTS, DESCRIPTOR_SIZE, MAX_STREAM_COUNT, PRESETS
from ..models.streams import resolve_backbone
from ..runtime.errors import UserError, lookup_option
from .recipes import ALL_STAGES, Recipe, Steps, count_trainable_stages

DEFAULT_MODEL = "cfbcnn_vit_small_patch14_dinov2+convnext_tiny@covariance+attention+pooled"
DEFAULT_RECIPE = "guided"
# The default model and recipe suit each other: the coarse stream is not trained, and gives the attention.
# Where only one of them is given and does not work that way, the other is taken from this pair.
DEFAULT_CNN_MODEL = "cfbcnn_convnext_tiny"
DEFAULT_CNN_RECIPE = "deep"
DEFAULT_IMAGE_SIZE = 224
ZOOM_LOCATOR = "vit_small_patch14_dinov2.lvd142m"
MAX_HEAD_WEIGHTS = 2**25
MIN_DESCRIPTOR_SIZE = 16384  # which tied with the default size on Grocery's validation images

# Each kind's name in timm. A control differs from a CF-BCNN only in how its streams are trained before the last step.
ARCHITECTURES = {
    "linear": "linear_cnn",
    "bcnn": "bcnn",
    "cfbcnn": "cfbcnn",
    "control_bcnn": "bcnn",  # together, as a B-CNN
    "control_fine": "cfbcnn",  # all on the fine labels
    "control_shuffled": "cfbcnn",  # the coarse ones on random groups of the true sizes
}
# The options of a model's name that are not poolings, each with the argument of `timm.create_model` that it sets.
FLAG_OPTIONS: dict[str, tuple[str, Any]] = {
    "attention": ("weighting", "attention"),
    "pooled": ("append_pooled", True),
    "zoom": ("locator", ZOOM_LOCATOR),
}


def limit_descriptor_size(size: int, class_count: int) -> int:
    """Shorten the default size where the classifier would exceed `MAX_HEAD_WEIGHTS`. Any other size is kept."""
    if size != DESCRIPTOR_SIZE or class_count * size <= MAX_HEAD_WEIGHTS:
        return size
    return max(MIN_DESCRIPTOR_SIZE, MAX_HEAD_WEIGHTS // class_count)


@dataclass(frozen=True)
class ModelSpec:
    """`backbones` run from the coarsest stream to the finest."""

    kind: str
    backbones: tuple[str, ...]
    pooling: str = "grouped"
    weighting: str = "uniform"
    append_pooled: bool = False
    locator: str = ""

    @classmethod
    def parse_name(cls, name: str) -> "ModelSpec":
        """Parse `KIND_BACKBONE[+BACKBONE][@OPTION[+OPTION...]]`. An option is a pooling or one of `FLAG_OPTIONS`."""
        if not isinstance(name, str):
            raise UserError(f"model must be a name or a network from `join`, got {type(name).__name__}")
        model, _, suffix = name.partition("@")
        options = suffix.split("+")
        pooling = "+".join(option for option in options if option and option not in FLAG_OPTIONS) or cls.pooling
        kind = next((kind for kind in ARCHITECTURES if model.startswith(f"{kind}_")), "")
        if not (backbone_names := kind and model.removeprefix(f"{kind}_")):
            raise UserError(f"unknown model {name!r}; expected one of {'_, '.join(ARCHITECTURES)}_ and a timm backbone")
        backbones = tuple(map(resolve_backbone, backbone_names.split("+")))
        if len(backbones) > (max_count := 1 if kind == "linear" else MAX_STREAM_COUNT):
            raise UserError(f"{name} has {len(backbones)} backbones; the limit is {max_count}")
        lookup_option("pooling", pooling, POOLINGS)
        is_pair = kind != "linear" and len(backbones) == 1
        flags: dict[str, Any] = dict(FLAG_OPTIONS[option] for option in options if option in FLAG_OPTIONS)
        return cls(kind, backbones * 2 if is_pair else backbones, pooling, **flags)

    @property
    def flag_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, _ in FLAG_OPTIONS.values()}

    @property
    def pretrained_names(self) -> tuple[str, ...]:
        """The timm models whose weights training starts from."""
        return (*self.backbones, self.locator) if self.locator else self.backbones

    @property
    def default_image_size(self) -> int:
        return DEFAULT_IMAGE_SIZE * get_crop_reduction(self.locator)

    @property
    def is_retrained(self) -> bool:
        return self.kind not in ("linear", "bcnn")

    @property
    def needs_hierarchy(self) -> bool:
        return self.kind in ("cfbcnn", "control_shuffled")

    def validate_hierarchy(self, hierarchy: Hierarchy) -> None:
        """Reject a hierarchy with fewer levels than there are streams."""
        if self.needs_hierarchy:
            hierarchy.get_levels(len(self.backbones))

    def count_trainable_stages(self, recipe: Recipe) -> int:
        steps = {"linear_cnn": recipe.linear, "bcnn": recipe.bilinear, "cfbcnn": recipe.coarse + recipe.linear}
        return count_trainable_stages(steps[ARCHITECTURES[self.kind]] + (recipe.joint if self.is_retrained else ()))

    def build_arguments(
        self, recipe: Recipe, image_size: tuple[int, int], class_count: int, resize_mode: str = "squash"
    ) -> dict[str, Any]:
        """Return the arguments of `timm.create_model`. Stages that `recipe` never trains are shared."""
        preset = f"{ARCHITECTURES[self.kind]}_{self.backbones[-1].partition('.')[0]}"
        is_preset = preset in PRESETS and self.backbones == (self.backbones[-1],) * 2
        model = {"model_name": preset if is_preset else ARCHITECTURES[self.kind], "backbones": list(self.backbones)}
        arguments: dict[str, Any] = {**model, "img_size": image_size, "num_classes": class_count}
        # Defaults are omitted, so that these arguments equal those in records that predate the options.
        options = {**self.flag_values, "resize_mode": resize_mode}
        arguments |= {name: value for name, value in options.items() if value != DEFAULT_ARGUMENTS[name]}
        if self.kind == "linear":
            return {**arguments, "hidden_size": recipe.linear_hidden}
        stage_count = self.count_trainable_stages(recipe)
        can_share = recipe.pretrained and len(set(self.backbones)) == 1 and stage_count < ALL_STAGES
        return {
            **arguments,
            "hidden_size": (self.pooling == "spatial" and recipe.spatial_hidden) or recipe.bilinear_hidden,
            "pooling": self.pooling,
            "descriptor_size": limit_descriptor_size(recipe.descriptor_size, class_count),
            "shared_stages": (-stage_count or "all") if can_share else 0,
        }


def get_default_model(recipe: Recipe) -> str:
    return DEFAULT_CNN_MODEL if recipe.trains_coarse_streams else DEFAULT_MODEL


def get_default_recipe(model: str | Network | None) -> str:
    is_guided = model is None or (isinstance(model, str) and ModelSpec.parse_name(model).weighting == "attention")
    return DEFAULT_RECIPE if is_guided else DEFAULT_CNN_RECIPE


@dataclass(frozen=True)
class ExecutionOptions:
    """How training is computed. In exact arithmetic and without dropout, none of these would change its result."""

    precision: str = "auto"
    accumulation_steps: int = 1  # micro-batches in each rank's part of a batch
    compile: bool = False
    cuda_graph: bool = False


@dataclass(frozen=True)
class TrainingConfig:
    """If `model` is a network from `join`, only the last line of Algorithm 1 is run."""

    model: ModelSpec | Network
    recipe: Recipe
    image_size: tuple[int, int]
    seed: int = 0
    execution: ExecutionOptions = ExecutionOptions()
    resize_mode: str = DEFAULT_ARGUMENTS["resize_mode"]

    @property
    def final_steps(self) -> Steps:
        """The steps that train the finished network."""
        if isinstance(self.model, Network) or self.model.is_retrained:
            return self.recipe.joint
        return self.recipe.linear if self.model.kind == "linear" else self.recipe.bilinear

    @property
    def locator(self) -> str:
        return self.model.config.locator if isinstance(self.model, Network) else self.model.locator

    @property
    def tuning_scale(self) -> float:
        """The factor by which phases shrink the images."""
        stream_size = min(self.image_size) / get_crop_reduction(self.locator)
        return min(1, max(0.5, self.recipe.tuning_size / stream_size)) if self.recipe.tuning_size else 1
