"""The options of a benchmark, and the command that repeats one of its runs."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..data.dataset import LabeledDataset
from ..data.sources import synthetic
from ..data.splits import FOLD_COUNT
from ..models.registry import validate_image_size
from ..runtime.distributed import validate_tracker
from ..runtime.errors import UserError, lookup_option
from ..runtime.validation import validate_argument
from ..training.config import ExecutionOptions, ModelSpec, TrainingConfig
from ..training.recipe_files import RecipeSource, load_recipe
from ..training.recipes import Recipe, get_recipe
from .table_one import IMAGE_SIZE, TABLE_ONE

SPLIT_NAMES = ["official", "paper", *(f"fold{index}" for index in range(FOLD_COUNT))]
DEFAULT_RECIPE = "quick"
# Options that a recorded command always gives, or that change no result.
UNLISTED_OPTIONS = ("data", "split", "recipe", "only", "seeds", "out", "deal", "log_with", "plugins", "profile_only")


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options of `cfbcnn bench`."""

    data: Any = None  # the synthetic dataset, even if a directory is called `demo`
    split: str = "official"
    recipe: RecipeSource = DEFAULT_RECIPE
    only: Sequence[str] = tuple(TABLE_ONE)
    seeds: Sequence[int] = (TrainingConfig.seed,)
    out: str | Path = Path("runs/bench")
    image_size: int = IMAGE_SIZE
    resize_mode: str = TrainingConfig.resize_mode
    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    precision: str = ExecutionOptions.precision
    accumulate: int = ExecutionOptions.accumulation_steps
    hierarchy: str | Path | None = None
    coarse_level: int | None = None
    per_class: int | None = None
    compile: bool = ExecutionOptions.compile
    cuda_graph: bool = ExecutionOptions.cuda_graph
    image_column: str | None = None
    fine_column: str | None = None
    coarse_column: str | None = None
    split_column: str | None = None
    encoding: str | None = None
    profile: bool = True
    profile_only: bool = False
    deal: bool = False
    log_with: str | None = None
    plugins: Sequence[str] = ()  # modules that the command line has imported

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Return the `arguments` that are not None, over the options of the recipe's file, over the defaults."""
        for name in arguments:
            lookup_option("option", name, dict.fromkeys(field.name for field in fields(cls)))
        arguments = {name: value for name, value in arguments.items() if value is not None}
        # `read_dataset` checks the path `hierarchy`. The rule of that name is for the argument of a network.
        arguments |= {name: validate_argument(name, arguments[name]) for name in arguments.keys() - {"hierarchy"}}
        config = cls(**read_file_options(arguments.get("recipe", DEFAULT_RECIPE)) | arguments)
        lookup_option("split", config.split, dict.fromkeys(SPLIT_NAMES))
        validate_tracker(config.log_with)
        if not isinstance(config.image_size, int):
            raise UserError(f"image_size must be an integer, got {config.image_size!r}")
        if config.profile_only and (config.deal or not config.profile):
            raise UserError(f"--profile-only cannot be combined with {'--deal' if config.deal else '--no-profile'}")
        config.create_training_config(config.only[0], config.seeds[0])
        return config

    @cached_property
    def specs(self) -> dict[str, ModelSpec]:
        return {name: ModelSpec.parse_name(name) for name in self.only}

    @cached_property
    def base_recipe(self) -> Recipe:
        return load_recipe(self.recipe, lambda _: DEFAULT_RECIPE)[0]

    @cached_property
    def resolved_recipe(self) -> Recipe:
        batch_size = None if self.profile_only else self.batch_size  # any recipe can be profiled at any batch size
        return get_recipe(self.base_recipe, self.epochs, self.lr, batch_size, self.optimizer)

    @cached_property
    def default_values(self) -> dict[str, Any]:
        return vars(BenchmarkConfig()) | read_file_options(self.recipe)

    def create_training_config(self, model_name: str, seed: int) -> TrainingConfig:
        execution = ExecutionOptions(self.precision, self.accumulate, self.compile, self.cuda_graph)
        spec, size = self.specs[model_name], validate_image_size(self.image_size)
        return TrainingConfig(spec, self.resolved_recipe, size, seed, execution, self.resize_mode)

    def format_command(self, dataset: LabeledDataset, model_name: str, seed: int) -> str:
        """Return the command that repeats one run."""
        return self._format_command(
            dataset, "--split", self.split, "--recipe", self.recipe, "--only", model_name, "--seeds", seed
        )

    def format_profile_command(self, dataset: LabeledDataset, model_names: Sequence[str]) -> str:
        return self._format_command(dataset, "--profile-only", "--recipe", self.recipe, "--only", *model_names)

    def _format_command(self, dataset: LabeledDataset, *selection: object) -> str:
        """The command has a verified dataset's name, and other paths as given."""
        is_path = isinstance(self.data, str | os.PathLike) and not dataset.is_named
        data = "demo" if dataset.name == synthetic.NAME and not is_path else self.data if is_path else dataset.name
        arguments = ["--data", data, *selection]
        for name, default in self.default_values.items():
            if name not in UNLISTED_OPTIONS and (value := getattr(self, name)) != default:
                flag = name.replace("_", "-")
                arguments += (
                    [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", value]
                )
        arguments += [part for name in self.plugins for part in ("--plugin", name)]
        return f"accelerate launch bench.py {shlex.join(map(str, arguments))}"


def read_file_options(recipe: RecipeSource) -> dict[str, Any]:
    """Return the options of a recipe's file, under the names of `BenchmarkConfig`."""
    _, options = load_recipe(recipe, lambda _: DEFAULT_RECIPE)
    lists = {new: (options.pop(old),) for old, new in (("model", "only"), ("seed", "seeds")) if old in options}
    return options | lists
