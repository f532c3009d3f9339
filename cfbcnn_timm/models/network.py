"""The network: shared stages, one stream per backbone, a descriptor and a head, behind timm's model API."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, cast

import torch
from timm.models import register_notrace_function
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ..runtime.errors import UserError
from ..runtime.hashing import hash_weights
from .attended_crop import AttendedCrop, get_crop_reduction, get_crop_size
from .class_statistics import ClassStatistics
from .descriptor import AverageDescriptor, BilinearDescriptor
from .fused_head import compute_head_logits
from .head import Head, create_linear_layer
from .normalization import NormalizationStats, create_adapter
from .pooling.spatial import SpatialPooling
from .readout import FeatureLayout, TokenReadout
from .stages import SingleStageBackbone, Stage
from .streams import Resize, Size, Stream, build_stream, resize_bilinear

TRAINING_HASH_LENGTH = 16  # hexadecimal digits of a file's SHA-256


class NetworkConfig(NamedTuple):
    """The resolved arguments of `timm.create_model` that determine the architecture."""

    backbones: list[str]
    input_stats: list[NormalizationStats]
    img_size: Size
    pooling: str
    descriptor_size: int
    shared_stages: int | str
    hidden_size: int
    weighting: str
    append_pooled: bool
    resize_mode: str
    locator: str


@register_notrace_function
def align_feature_maps(maps: list[Tensor]) -> Tensor:
    """Resize feature maps (batch, channels, height, width) to the finest grid among them, and concatenate them."""
    grid = (max(x.shape[2] for x in maps), max(x.shape[3] for x in maps))
    return maps[0] if len(maps) == 1 else torch.cat([resize_bilinear(x, grid) for x in maps], dim=1)


class Network(nn.Module):
    """A linear CNN (one backbone) or a bilinear CNN (several, from the coarsest to the finest).

    Create one with `timm.create_model`. Its inputs are normalized for the last backbone.
    """

    def __init__(
        self,
        cfg: NetworkConfig,
        hierarchy: dict[str, Any] | None,
        stream_weights: dict[str, Any],
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.backbones, self.input_stats, self.img_size = cfg.backbones, cfg.input_stats, cfg.img_size
        self.num_classes, self.in_chans, self.global_pool = num_classes, in_chans, global_pool
        self.config, self.hierarchy, self._model_args = cfg, hierarchy, {}
        self.training_hashes: frozenset[str] = frozenset()  # of the image files that it was trained on
        self.class_statistics: ClassStatistics | None = None
        kwargs: Any = {"in_chans": in_chans, "drop_path_rate": drop_path_rate, "device": device, "dtype": dtype}
        kwargs["with_readout"] = cfg.weighting == "attention" or cfg.append_pooled
        stream_size = get_crop_size(cfg.img_size) if cfg.locator else cfg.img_size
        streams: list[Stream] = []
        for name in cfg.backbones:
            if (stream_weights["pretrained"] or cfg.shared_stages) and name in cfg.backbones[: len(streams)]:
                streams.append(copy.deepcopy(streams[cfg.backbones.index(name)]))
            else:
                streams.append(build_stream(name, stream_size, **stream_weights, **kwargs))
        fine, fine_stats = streams[-1], cfg.input_stats[-1]
        factory_kwargs = _get_factory_kwargs(fine.stages[0])
        shared_count = _count_shared_stages(cfg, len(fine.stages))

        self.crop: AttendedCrop | nn.Identity = nn.Identity()
        if cfg.locator:
            self.crop = AttendedCrop(cfg.locator, fine_stats, **stream_weights, **kwargs)
        self.trunk = nn.Sequential(*fine.stages[:shared_count])
        adapters = [create_adapter(fine_stats, stats) for stats in cfg.input_stats]
        self.adapters = nn.ModuleList(adapters).to(**factory_kwargs)
        self.streams = nn.ModuleList(nn.Sequential(*stream.stages[shared_count:]) for stream in streams)

        channel_counts = [stream.levels[-1]["num_chs"] for stream in streams]
        self.grid = (max(stream.grid[0] for stream in streams), max(stream.grid[1] for stream in streams))
        readout_indices = [
            i for i, stream in enumerate(streams) if isinstance(stream.stages[-1].layers[-1], TokenReadout)
        ]
        layout = FeatureLayout(channel_counts, tuple(readout_indices), cfg.weighting, cfg.append_pooled)
        self.descriptor: AverageDescriptor | BilinearDescriptor = AverageDescriptor(layout)
        if len(streams) > 1:
            descriptor = BilinearDescriptor(cfg.pooling, layout, math.prod(self.grid), cfg.descriptor_size)
            self.descriptor = descriptor.to(factory_kwargs["device"])
        self.head = Head(self.descriptor.size, cfg.hidden_size, num_classes, drop_rate, **factory_kwargs)

        self.num_features, self.head_hidden_size = sum(channel_counts), cfg.hidden_size or self.descriptor.size
        self.feature_info = [{**level, "module": f"level{index}"} for index, level in enumerate(fine.levels)]
        reduction = min(stream.levels[-1]["reduction"] for stream in streams)
        self.feature_info[-1].update(num_chs=self.num_features, reduction=reduction)
        for level in self.feature_info:
            level["reduction"] *= get_crop_reduction(cfg.locator)
        first_convs = [conv for stream in streams for conv in stream.first_convs]
        first_convs += self.crop.first_convs if isinstance(self.crop, AttendedCrop) else []
        first_conv_names = tuple(name for name, module in self.named_modules() if module in first_convs)
        self._traits = {"first_conv": first_conv_names, "img_size": cfg.img_size}

    def accepts_any_image_size(self) -> bool:
        """Return whether images smaller than `img_size` are certain to be valid, and cheaper to process."""
        modules = nn.ModuleList([self.trunk, self.streams, self.descriptor]).modules()
        return not any(isinstance(module, Resize | SingleStageBackbone | SpatialPooling) for module in modules)

    def set_class_names(self, fine: Sequence[str], coarse: Sequence[str] | None = None) -> None:
        """Name each output's class and, optionally, its coarse class, as `predict`, `evaluate` and `export` require.

        Raises:
            UserError: A list does not have one string for each output, or a fine name is repeated.
        """
        fine_names = _validate_class_names("fine", fine, self.num_classes)
        coarse_names = fine_names if coarse is None else _validate_class_names("coarse", coarse, self.num_classes)
        if len(set(fine_names)) < len(fine_names):
            raise UserError(f"fine must have distinct names, got {max(fine_names, key=fine_names.count)!r} repeatedly")
        paths = [list(dict.fromkeys(path)) for path in zip(coarse_names, fine_names, strict=True)]
        self.hierarchy = {"fine": fine_names, "coarse": coarse_names, "upper": [], "paths": paths}
        cast(dict[str, Any], self.pretrained_cfg)["label_names"] = fine_names

    def hash_feature_layers(self) -> str:
        """Hash the weights of every layer before the classifier."""
        return hash_weights(nn.ModuleList([self.trunk, self.streams, self.descriptor, self.head.hidden, self.crop]))

    def get_class_statistics(self) -> ClassStatistics | None:
        """Return the statistics from `train`, unless the classes or the layers before the classifier have changed."""
        statistics = self.class_statistics
        has_classes = statistics and statistics.means.shape == (self.num_classes, self.head_hidden_size)
        return (
            statistics
            if statistics and has_classes and statistics.features_hash == self.hash_feature_layers()
            else None
        )

    def get_stages(self, stream_index: int) -> list[Stage]:
        """Return the stages of a stream in order, including the shared ones."""
        return [*self.trunk, *self.streams[stream_index].children()]  # type: ignore[list-item]

    def forward_features(self, x: Tensor) -> Tensor:
        """(batch, in_chans, height, width) -> (batch, num_features, grid height, grid width)."""
        x = self.trunk(self.crop(x))
        maps = [stream(adapter(x)) for adapter, stream in zip(self.adapters, self.streams, strict=True)]
        return align_feature_maps(maps)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.global_pool == "":
            return x
        if pre_logits:
            return self.head(self.descriptor(x), pre_logits=True)
        return compute_head_logits(self.descriptor, self.head, x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the finest stream's feature maps by level. The last level concatenates all the streams."""
        if output_fmt != "NCHW":
            raise UserError(f"output_fmt must be 'NCHW', got {output_fmt!r}")
        level_indices, _ = self._select_levels(indices)
        levels: list[Tensor] = []
        trunk_output = x = self.crop(x)
        for index, stage in enumerate(self.get_stages(-1)):
            x, maps = stage.forward_levels(x)
            levels += maps
            if index < len(self.trunk):
                trunk_output = x
        maps = [
            stream(adapter(trunk_output)) for adapter, stream in zip(self.adapters, self.streams[:-1], strict=False)
        ]
        levels[-1] = align_feature_maps([*maps, levels[-1]])
        intermediates = [levels[index] for index in level_indices]
        return intermediates if intermediates_only else (levels[-1], intermediates)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        level_indices, last_index = self._select_levels(indices)
        prunes_streams = last_index < len(self.feature_info) - 1
        if prunes_streams:
            self.feature_info = self.feature_info[: last_index + 1]
            self.num_features, stage_count = self.feature_info[-1]["num_chs"], self.feature_info[-1]["stage"] + 1
            self.streams = nn.ModuleList([nn.Sequential(*self.get_stages(-1)[:stage_count])])
            self.trunk, self.adapters = nn.Sequential(), nn.ModuleList([nn.Identity()])
        if prune_head or prunes_streams:
            self.head.hidden, self.head_hidden_size = nn.Sequential(), self.descriptor.size
            self.reset_classifier(0, "")
        return level_indices

    def _select_levels(self, indices: int | list[int] | None) -> tuple[list[int], int]:
        level_count = len(self.feature_info)
        try:
            return feature_take_indices(level_count, indices)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"out_indices or indices must select from {level_count} levels, got {indices!r}") from error

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    @property
    def _model_args(self) -> dict[str, Any]:
        """The arguments that timm saves. timm sets the caller's, which lack weight tags and the current hierarchy."""
        arguments = {name: value for name, value in self._arguments.items() if not name.endswith("_backbone")}
        return {**arguments, **self.config._asdict(), "hierarchy": self.hierarchy}

    @_model_args.setter
    def _model_args(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        classifier = create_linear_layer(self.head_hidden_size, num_classes, **_get_factory_kwargs(self))
        self.head.fc = classifier.train(self.head.training)
        self.num_classes, self.hierarchy, self.class_statistics = num_classes, None, None
        cast(dict[str, Any], self.pretrained_cfg).pop("label_names", None)
        if global_pool is not None:
            self.global_pool = global_pool

    def group_matcher(self, coarse: bool = False) -> Any:
        """Group parameters by the depth of their stage, for layer-wise learning rate decay."""

        def get_depth(name: str) -> float:
            root, *path = name.split(".")
            if root == "head":
                return math.inf
            if root == "crop":
                return 0
            return int(path[0]) if root == "trunk" else len(self.trunk) + int(path[1])

        return get_depth

    def no_weight_decay(self) -> set[str]:
        return {
            f"{path}.{name}"
            for path, module in self.named_modules()
            if module is not self and hasattr(module, "no_weight_decay")
            for name in module.no_weight_decay()
        }

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.modules():
            if isinstance(stage, Stage):
                stage.set_grad_checkpointing(enable)


def _validate_class_names(parameter: str, names: Any, class_count: int) -> list[str]:
    values = list(names) if isinstance(names, Iterable) and not isinstance(names, str | Set | Mapping) else []
    if len(values) != class_count or not all(isinstance(name, str) and name for name in values):
        raise UserError(f"{parameter} must be a list of {class_count} names, one for each output, got {names!r:.200}")
    return list(map(str, values))


def _count_shared_stages(cfg: NetworkConfig, stage_count: int) -> int:
    count = stage_count if cfg.shared_stages == "all" else int(cfg.shared_stages)
    if count > stage_count:
        raise UserError(f"shared_stages must be 'all' or at most {stage_count} for {cfg.backbones[-1]}, got {count!r}")
    if count and (len(set(cfg.backbones)) > 1 or any(stats != cfg.input_stats[0] for stats in cfg.input_stats)):
        raise UserError(f"shared_stages requires one backbone and one normalization, got backbones={cfg.backbones}")
    return max(0, count + stage_count) if count < 0 else count


def _get_factory_kwargs(module: nn.Module) -> dict[str, Any]:
    parameter = next(module.parameters())
    return {"device": parameter.device, "dtype": parameter.dtype}
