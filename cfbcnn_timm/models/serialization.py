"""Model directories: `config.json` and `model.safetensors`, as timm's `local-dir:` reads them."""

from pathlib import Path

import timm
from safetensors import SafetensorError
from safetensors.torch import save_file
from timm.models._hub import load_model_config_from_path, save_config_for_hf

from ..runtime.errors import UserError
from ..runtime.files import write_atomically
from ..runtime.validation import validate_argument
from .class_statistics import STATISTICS_FILE
from .network import Network
from .registry import DEFAULT_BACKBONES, TRAINING_HASHES_KEY, WEIGHTS_FILE

CONFIG_FILE = "config.json"


def save(network: Network, folder: str | Path) -> None:
    """Write a model directory. `config.json` is renamed last, so a directory that has one is complete.

    Args:
        network: A cfbcnn-timm model.
        folder: The output directory, which is created if necessary.
    Raises:
        UserError: An argument is invalid, or a file cannot be written.
    """
    if not isinstance(network, Network):
        raise UserError(f"network must be an unwrapped cfbcnn-timm model, got {type(network).__name__}")
    if any(parameter.is_meta for parameter in network.parameters()):
        raise UserError("network must have weights, got parameters on device='meta'")
    validate_argument("folder", folder)
    labels = {"label_names": validate_argument("hierarchy", network.hierarchy)["fine"]} if network.hierarchy else {}
    with write_atomically(Path(folder, CONFIG_FILE)) as config_path:
        try:
            save_config_for_hf(network, config_path, model_config=labels)
        except (TypeError, ValueError) as error:
            raise UserError(f"the arguments of network must be JSON-serializable: {error}") from error
        with write_atomically(Path(folder, WEIGHTS_FILE)) as weights_path:
            tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
            save_file(tensors, weights_path, {TRAINING_HASHES_KEY: " ".join(sorted(network.training_hashes))})
        if statistics := network.get_class_statistics():
            with write_atomically(Path(folder, STATISTICS_FILE)) as statistics_path:
                statistics.write_file(statistics_path)
        else:
            Path(folder, STATISTICS_FILE).unlink(missing_ok=True)  # of the model that this one replaces


def load(folder: str | Path) -> Network:
    """Load a model without running code from it or downloading anything.

    Args:
        folder: A directory written by `save` or `train`.
    Returns:
        The network, in eval mode.
    Raises:
        UserError: `folder` is not a model directory, or its files are corrupt.
    """
    validate_argument("folder", folder)
    for file_name in (CONFIG_FILE, WEIGHTS_FILE):
        if not Path(folder, file_name).is_file():
            raise UserError(f"{folder} is not a model directory: it has no {file_name}")
    try:
        cfg, architecture, _ = load_model_config_from_path(folder)
        if architecture not in DEFAULT_BACKBONES:
            raise UserError(f"{folder} has architecture={architecture!r}, which is not a cfbcnn-timm model")
        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
        if network.num_classes != cfg["num_classes"]:  # timm has replaced the classifier with a random one
            raise ValueError(f"num_classes is both {network.num_classes} and {cfg['num_classes']}")
        return network.eval()
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read the model in {folder}: {error}") from error
    except (AttributeError, LookupError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise UserError(f"the model in {folder} is corrupt: {' '.join(str(error).split())[:300]}") from error
