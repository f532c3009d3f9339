"""Recipes: every choice of how to train, as plain values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers

from ..data.augmentation import Augmentation
from ..models.registry import DESCRIPTOR_SIZE
from ..runtime.errors import UserError, lookup_option
from ..runtime.validation import validate_argument, validate_options

ALL_STAGES = 99  # more than any stream has; stored recipes hold this value


@dataclass(frozen=True)
class HeadFit:
    """Set the classifier by ridge regression on the descriptors of `views` views of each image."""

    ridge: float = 0.1  # relative to the descriptors' mean squared distance from their mean
    gain: float = 10.0  # turns scores near 0 and 1 into logits
    views: int = 1
    balance: float = 0.5  # 0 weights all images equally, 1 all classes


@dataclass(frozen=True)
class Phase:
    """Epochs of training on the head and on the last `stages` stages of each stream, warmed up and then annealed."""

    epochs: int
    stages: int
    lr: float = 1e-4
    head_lr: float = 1e-4
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    dropout: float = 0.2  # on the descriptor; it also makes initially equal streams diverge
    balance: float = 0.5  # 0 samples all images equally, 1 all classes
    batch_size: int = 32  # over all processes
    train_batch_norm: bool = False  # whether BatchNorm in the trained stages uses batch statistics
    optimizer: str = "adamw"  # a name in `timm.optim.list_optimizers()`
    layer_decay: float = 1.0  # each trained stage's rate over that of the next stage


Steps = tuple[HeadFit | Phase, ...]
STEP_LIST_FIELDS = ("linear", "bilinear", "joint", "coarse")


@dataclass(frozen=True)
class Recipe:
    name: str
    linear: Steps  # a linear classifier, and so each stream of a CF-BCNN
    bilinear: Steps  # a B-CNN
    joint: Steps  # a CF-BCNN, once its streams are joined
    coarse: Steps = ()  # a CF-BCNN's coarser streams, if they are not to follow `linear`
    views: int = 0  # views of each image that the epochs cycle through; with 0, every sample is augmented anew
    augmentation: Augmentation = Augmentation()  # noqa: RUF009 (it is frozen)
    linear_hidden: int = 0
    bilinear_hidden: int = 0
    spatial_hidden: int = 0  # under spatial pooling, whose descriptor is far shorter, if not `bilinear_hidden`
    descriptor_size: int = DESCRIPTOR_SIZE
    pretrained: bool = True
    tuning_size: int = 0  # phases downscale larger images to this side length, by a factor of 2 at most

    def __post_init__(self) -> None:
        validate_options(**vars(self), **vars(self.augmentation))
        for name in STEP_LIST_FIELDS:
            steps = getattr(self, name)
            if not isinstance(steps, tuple) or not all(isinstance(step, HeadFit | Phase) for step in steps):
                raise UserError(f"{name} must be a tuple of HeadFit and Phase steps, got {steps!r:.200}")
            for field_name, value in (item for step in steps for item in vars(step).items()):
                validate_argument(field_name, value)
        for name in {phase.optimizer for phase in self.phases} - {Phase.optimizer}:
            _validate_optimizer(name)
        for steps, hidden in (
            (self.linear + self.coarse, self.linear_hidden),
            (self.bilinear + self.joint, self.bilinear_hidden or self.spatial_hidden),
        ):
            if hidden and any(isinstance(step, HeadFit) for step in steps):
                raise UserError("a head with a hidden layer has no closed-form fit; use a Phase with stages=0")

    @property
    def phases(self) -> list[Phase]:
        return [step for name in STEP_LIST_FIELDS for step in getattr(self, name) if isinstance(step, Phase)]

    @property
    def trains_coarse_streams(self) -> bool:
        return any(isinstance(step, Phase) for step in self.coarse or self.linear)

    def replace_phases(self, suffix: str, transform: Callable[[Phase], Phase]) -> "Recipe":
        """Return a copy with `transform` applied to each phase, and `suffix` appended to its name."""
        step_lists: dict[str, Any] = {
            name: tuple(transform(step) if isinstance(step, Phase) else step for step in getattr(self, name))
            for name in STEP_LIST_FIELDS
        }
        return replace(self, name=f"{self.name}-{suffix}", **step_lists)

    def with_epochs(self, epochs: int) -> "Recipe":
        """Return a renamed copy whose longest phase has `epochs` epochs, with the other phases in proportion."""
        longest = max((phase.epochs for phase in self.phases), default=1)
        return self.replace_phases(
            str(epochs), lambda phase: replace(phase, epochs=max(1, round(phase.epochs * epochs / longest)))
        )

    def with_lr(self, lr: float) -> "Recipe":
        """Return a renamed copy whose highest stream rate, or else head rate, is `lr`. All rates keep their ratios."""
        peak = max((phase.lr for phase in self.phases if phase.stages), default=0)
        peak = peak or max((phase.head_lr for phase in self.phases), default=0)
        if not peak:
            raise UserError(f"lr={lr} cannot scale the {self.name} recipe, which has no positive learning rate")
        return self.replace_phases(
            f"lr{lr:g}", lambda phase: replace(phase, lr=phase.lr / peak * lr, head_lr=phase.head_lr / peak * lr)
        )


def _validate_optimizer(name: str) -> None:
    lookup_option("optimizer", name, dict.fromkeys(list_optimizers()))
    if get_optimizer_info(name).second_order:
        raise UserError(f"optimizer={name!r} needs second derivatives, which the training step does not compute")
    try:
        create_optimizer_v2([torch.zeros(2, 2, requires_grad=True)], name, lr=1e-3)
    except (AssertionError, ImportError, RuntimeError, ValueError) as error:
        raise UserError(f"optimizer={name!r} is not available: {error}") from error


def count_trainable_stages(steps: Steps) -> int:
    """Return the largest number of final stages that any of `steps` trains."""
    return max((step.stages for step in steps if isinstance(step, Phase)), default=0)


_LINEAR_FIT, _BILINEAR_FIT = HeadFit(ridge=1.0), HeadFit(ridge=0.03)
_TUNE = Phase(4, stages=1, lr=3e-4, head_lr=1e-3, batch_size=64)
_RETRAIN = Phase(1, stages=1, lr=1e-5, head_lr=1e-4, batch_size=64)
QUICK = Recipe(
    "quick",
    linear=(_LINEAR_FIT, _TUNE),
    bilinear=(_BILINEAR_FIT, _TUNE),
    joint=(_BILINEAR_FIT, _RETRAIN),
    views=4,
)


def _create_two_size_recipe(name: str, tune: Phase, coarse_epochs: int, tuning_size: int) -> Recipe:
    """Tune on small crops, and then fit the head at the model's size. docs/record.md has the trials behind this."""
    fit = replace(_BILINEAR_FIT, views=2)
    return Recipe(
        name,
        linear=(tune, replace(fit, ridge=0.1)),
        bilinear=(tune, fit),
        joint=(fit,),
        coarse=(replace(tune, epochs=coarse_epochs),),
        augmentation=Augmentation(zoom=(0.5, 1.0), aspect=1.33, degrees=0),
        tuning_size=tuning_size,
    )


_TUNE_DEEPER = Phase(4, stages=2, lr=1e-4, head_lr=1e-3, label_smoothing=0, dropout=0)
DEEP = _create_two_size_recipe("deep", _TUNE_DEEPER, coarse_epochs=2, tuning_size=160)
FULL = _create_two_size_recipe("full", replace(_TUNE_DEEPER, epochs=8, lr=6e-5), coarse_epochs=3, tuning_size=224)
# A pretrained ViT's attention already finds the object, so these two leave the coarse stream as it is.
_GUIDED_FIT = HeadFit(ridge=0.3, views=2)
GUIDED = replace(
    DEEP,
    name="guided",
    linear=(_TUNE_DEEPER, _GUIDED_FIT),
    bilinear=(_TUNE_DEEPER, _GUIDED_FIT),
    joint=(_GUIDED_FIT,),
    coarse=(_GUIDED_FIT,),
)
_FROZEN_STEPS = (replace(_GUIDED_FIT, views=1),)
FROZEN = Recipe("frozen", _FROZEN_STEPS, _FROZEN_STEPS, _FROZEN_STEPS, views=1)

_PAPER_HEAD = Phase(40, stages=0, head_lr=1e-3, label_smoothing=0, dropout=0.5, balance=1)
_PAPER_STEPS = (_PAPER_HEAD, replace(_PAPER_HEAD, epochs=20, stages=ALL_STAGES, lr=2e-5, head_lr=1e-4))
# With this descriptor, two ResNet-50s and the head come to about the paper's 52M parameters.
PAPER = Recipe(
    "paper",
    linear=_PAPER_STEPS,
    bilinear=_PAPER_STEPS,
    joint=_PAPER_STEPS,
    linear_hidden=256,
    bilinear_hidden=128,
    spatial_hidden=704,  # the paper's 0.5M weights, on ResNet-50's 5 x 5 grid at 150 px
    descriptor_size=32768,
)

_SCRATCH_PHASE = Phase(30, stages=ALL_STAGES, lr=1e-3, head_lr=1e-3, train_batch_norm=True)
SCRATCH = Recipe(
    "scratch",
    linear=(_SCRATCH_PHASE,),
    bilinear=(_SCRATCH_PHASE,),
    joint=(HeadFit(), replace(_SCRATCH_PHASE, epochs=10, lr=1e-4, head_lr=1e-4)),
    pretrained=False,
)

RECIPES = {recipe.name: recipe for recipe in (QUICK, DEEP, FULL, GUIDED, FROZEN, PAPER, SCRATCH)}


PHASE_OPTIONS = ("epochs", "lr", "batch_size", "optimizer")  # the arguments of `get_recipe`


def get_recipe(
    name: str | Recipe,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
) -> Recipe:
    """Return a recipe, with each of the other arguments that is not None applied to its phases."""
    recipe = name if isinstance(name, Recipe) else lookup_option("recipe", name, RECIPES)
    overrides = dict(zip(PHASE_OPTIONS, (epochs, lr, batch_size, optimizer), strict=True))
    values = {key: validate_argument(key, value) for key, value in overrides.items() if value is not None}
    if values and not recipe.phases:
        raise UserError(f"the {recipe.name} recipe has no gradient steps, so {', '.join(values)} would have no effect")
    if epochs is not None:
        recipe = recipe.with_epochs(values["epochs"])
    if lr is not None:
        recipe = recipe.with_lr(values["lr"])
    if batch_size is not None:
        recipe = recipe.replace_phases(f"batch{batch_size}", partial(replace, batch_size=values["batch_size"]))
    if optimizer is not None:
        recipe = recipe.replace_phases(optimizer, partial(replace, optimizer=optimizer))
    return recipe
