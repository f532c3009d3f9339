"""The entry points of `timm.create_model`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model, resolve_pretrained_cfg
from timm.models._input import update_model_args

from ..runtime.errors import UserError, lookup_option
from ..runtime.validation import RESIZE_MODES, validate_argument
from .class_statistics import STATISTICS_FILE, ClassStatistics
from .network import Network, NetworkConfig
from .normalization import get_input_stats
from .readout import WEIGHTINGS
from .streams import resolve_backbone

FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"
TRAINING_HASHES_KEY = "training_hashes"  # in the metadata of that file
MAX_STREAM_COUNT = 8
DESCRIPTOR_SIZE = 65536
DEFAULT_ARGUMENTS: dict[str, Any] = {
    "pooling": "grouped",
    "descriptor_size": DESCRIPTOR_SIZE,
    "shared_stages": 0,
    "hidden_size": 0,
    "weighting": "uniform",
    "append_pooled": False,
    "resize_mode": "squash",
    "locator": "",
}

PRESET_BACKBONES = ("resnet18", "resnet50", "vgg16", "convnext_tiny")
PRESETS = {f"{kind}_{backbone}": [backbone] * 2 for kind in ("cfbcnn", "bcnn") for backbone in PRESET_BACKBONES}
DEFAULT_BACKBONES = {"cfbcnn": ["resnet18"] * 2, "bcnn": ["resnet18"] * 2, "linear_cnn": ["resnet18"], **PRESETS}

# timm reads `default_cfgs` at registration.
_DEFAULT_CFG = {"input_size": (3, 224, 224), **RESIZE_MODES["squash"], "classifier": "head.fc"}
default_cfgs = generate_default_cfgs(dict.fromkeys(DEFAULT_BACKBONES, _DEFAULT_CFG))


def validate_image_size(size: int | Sequence[int]) -> tuple[int, int]:
    size = validate_argument("img_size", size)
    height, width = map(int, size if isinstance(size, Sequence) else (size, size))
    return height, width


def _pop_network_config(variant: str, input_size: Sequence[int], kwargs: dict[str, Any]) -> NetworkConfig:
    """Remove the architecture arguments from `kwargs`, and resolve their defaults and weight tags."""
    names = list(kwargs.pop("backbones", None) or DEFAULT_BACKBONES[variant])
    if not (len(names) == 1 if variant == "linear_cnn" else 2 <= len(names) <= MAX_STREAM_COUNT):
        raise UserError(f"backbones must have 1 name for linear_cnn, otherwise 2 to {MAX_STREAM_COUNT}, got {names}")
    names[0] = kwargs.pop("coarse_backbone", None) or names[0]
    names[-1] = kwargs.pop("fine_backbone", None) or names[-1]
    names = [resolve_backbone(name) for name in names]
    input_stats, in_chans = kwargs.pop("input_stats", None), kwargs.get("in_chans", input_size[0])
    if not input_stats or len(input_stats[0][0]) != in_chans:
        input_stats = [get_input_stats(name, in_chans) for name in names]
    if len(input_stats) != len(names):
        raise UserError(f"input_stats must have {len(names)} entries, one per backbone, got {len(input_stats)}")
    options = {name: kwargs.pop(name, default) for name, default in DEFAULT_ARGUMENTS.items()}
    lookup_option("weighting", options["weighting"], dict.fromkeys(WEIGHTINGS))
    options["locator"] = options["locator"] and resolve_backbone(options["locator"])
    return NetworkConfig(names, input_stats, validate_image_size(kwargs.pop("img_size", input_size[1:])), **options)


@torch.inference_mode(mode=False)  # inference tensors cannot be trained, and shape inference needs autograd
def _create_network(variant: str, *, pretrained: bool, cache_dir: str | Path | None = None, **kwargs: Any) -> Any:
    if (version := kwargs.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"expected format_version={FORMAT_VERSION}, got {version!r}; upgrade cfbcnn-timm")
    overlay = kwargs.pop("pretrained_cfg_overlay", None) or {}
    cfg = resolve_pretrained_cfg(variant, kwargs.pop("pretrained_cfg", None), overlay)
    has_saved_weights = bool(cfg.file or cfg.url or cfg.hf_hub_id or cfg.state_dict)
    if pretrained and cfg.source == "local-dir" and not Path(cfg.file, WEIGHTS_FILE).is_file():
        raise UserError(f"{cfg.file} has no {WEIGHTS_FILE}; pickled weights are never opened")

    config, hierarchy = _pop_network_config(variant, cfg.input_size, kwargs), kwargs.pop("hierarchy", None)
    if cfg.source in ("local-dir", "hf-hub"):  # a saved hierarchy may predate the saved head
        kwargs.setdefault("num_classes", cfg.num_classes)
    if hierarchy and kwargs.setdefault("num_classes", len(hierarchy["fine"])) != len(hierarchy["fine"]):
        hierarchy = None  # the head is being replaced
    model = build_model_with_cfg(
        Network,
        variant,
        pretrained and has_saved_weights,
        pretrained_cfg=cfg,
        model_cfg=config,
        cache_dir=cache_dir,
        feature_cfg={"feature_cls": "getter", "out_indices": None, **kwargs.pop("feature_cfg", {})},
        stream_weights={"pretrained": pretrained and not has_saved_weights, "cache_dir": cache_dir},
        hierarchy=hierarchy,
        **kwargs,
    )
    network = model if isinstance(model, Network) else model.model
    if pretrained and cfg.source == "local-dir":
        with safe_open(Path(cfg.file, WEIGHTS_FILE), "pt") as file:
            network.training_hashes = frozenset((file.metadata() or {}).get(TRAINING_HASHES_KEY, "").split())
        if (statistics_path := Path(cfg.file, STATISTICS_FILE)).is_file():
            network.class_statistics = ClassStatistics.read_file(statistics_path)
    mean, std = map(tuple, config.input_stats[-1])
    model.pretrained_cfg.update(input_size=(network.in_chans, *config.img_size), mean=mean, std=std)
    model.pretrained_cfg.update(RESIZE_MODES[config.resize_mode])
    model.pretrained_cfg.update({"pool_size": network.grid, "first_conv": network._traits["first_conv"], **overlay})
    # Defaults are saved too, so that changing one does not change a saved model.
    update_model_args(model, **config._asdict(), hierarchy=hierarchy, format_version=FORMAT_VERSION)
    return model


def _register_variant(variant: str) -> None:
    def create_variant(pretrained: bool = False, **kwargs: Any) -> Any:
        kwargs = {name: validate_argument(name, value) for name, value in kwargs.items() if value is not None}
        return _create_network(variant, pretrained=pretrained, **kwargs)

    create_variant.__name__ = variant
    setattr(sys.modules[__name__], variant, register_model(create_variant))  # timm adds the name to `__all__`


for _variant in DEFAULT_BACKBONES:
    _register_variant(_variant)
