"""Join trained classifiers, without their heads, as the streams of one bilinear network."""

import copy
from typing import Any

import timm
import torch
from timm.models._input import get_model_args
from torch import nn

from ..runtime.errors import UserError, lookup_option
from .network import Network
from .normalization import NormalizationStats
from .registry import DEFAULT_BACKBONES
from .stages import split_into_stages

ALLOWED_MODEL_ARGS = {"num_classes", "in_chans", "global_pool", "img_size"}  # any other may change a backbone's layers


@torch.inference_mode(mode=False)  # inference tensors cannot be trained
def join(*classifiers: Any, **kwargs: Any) -> Network:
    """Create a CF-BCNN from trained classifiers.

    Args:
        *classifiers: Two or more timm models, from the coarsest to the finest.
        **kwargs: Arguments of `timm.create_model`, such as `num_classes` and `pooling`.
    Returns:
        A network with copies of the classifiers as its streams, and a new head.
    Raises:
        UserError: An argument is invalid, or a stream cannot reproduce a classifier.
    """
    if len(classifiers) < 2:
        raise UserError(f"join requires at least 2 classifiers, got {len(classifiers)}")
    names, stats, streams = zip(*map(_extract_stream, classifiers), strict=True)
    fine = classifiers[-1]
    in_chans, *size = timm.data.resolve_model_data_config(fine)["input_size"]
    kwargs = {"model_name": "cfbcnn", "num_classes": fine.num_classes, "in_chans": in_chans, "img_size": size, **kwargs}
    lookup_option("model_name", kwargs["model_name"], DEFAULT_BACKBONES)
    if kwargs.get("features_only"):
        raise UserError(f"join does not support features_only={kwargs['features_only']!r}")
    locators = {x.config.locator if isinstance(x, Network) else "" for x in classifiers}
    if len(locators) > 1:
        raise UserError(f"the classifiers must have one locator or none, got {sorted(locators)}")
    (locator,) = locators
    network = timm.create_model(**{"locator": locator, **kwargs, "backbones": list(names), "input_stats": list(stats)})
    if network.config.locator != locator:
        raise UserError(f"locator must be that of the classifiers, {locator!r}, got {kwargs['locator']!r}")
    if locator:
        network.crop.load_state_dict(fine.crop.state_dict())
    for index, stream in enumerate(streams):
        target = nn.Sequential(*network.get_stages(index))
        keys = {key.replace(".readout.", "."): key for key in target.state_dict()}  # either side may have a readout
        state = {keys.get(key.replace(".readout.", "."), key): value for key, value in stream.state_dict().items()}
        try:
            target.load_state_dict(state)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise UserError(
                f"cannot copy {names[index]} to a stream of img_size={network.img_size}: {cause}"
            ) from error
    shared_tensors = [tensor.cpu() for tensor in network.trunk.state_dict().values()]
    for stream in streams:
        if not all(map(torch.equal, shared_tensors, (tensor.cpu() for tensor in stream.state_dict().values()))):
            raise UserError(f"the classifiers' weights differ within shared_stages={kwargs['shared_stages']!r}")
    return network.to(next(fine.parameters()).device)


def _extract_stream(classifier: Any) -> tuple[str, NormalizationStats, nn.Sequential]:
    """Return the backbone name, input normalization and stages of `classifier`."""
    if isinstance(classifier, Network):
        return classifier.backbones[-1], classifier.input_stats[-1], nn.Sequential(*classifier.get_stages(-1))
    if not isinstance(classifier, nn.Module) or not (cfg := getattr(classifier, "pretrained_cfg", None)):
        raise UserError(f"classifiers must be created by timm.create_model, got {type(classifier).__name__}")
    name = f"{cfg['architecture']}.{cfg['tag']}" if cfg.get("tag") else cfg["architecture"]
    if unsupported := sorted(get_model_args(classifier).keys() - ALLOWED_MODEL_ARGS):
        raise UserError(f"{name} was created with {', '.join(unsupported)}, which a stream cannot reproduce")
    return name, [list(cfg["mean"]), list(cfg["std"])], nn.Sequential(*split_into_stages(copy.deepcopy(classifier)))
