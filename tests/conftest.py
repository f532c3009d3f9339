from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import cfbcnn_timm
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.dataset import LabeledDataset
from cfbcnn_timm.data.image_store import decode_dataset
from cfbcnn_timm.data.sources import synthetic
from cfbcnn_timm.data.tensor_cache import TensorCache
from cfbcnn_timm.harness import peak_memory, profiling
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training import algorithm
from cfbcnn_timm.training.config import ExecutionOptions, ModelSpec, TrainingConfig
from cfbcnn_timm.training.recipes import HeadFit, Phase, Recipe
from cfbcnn_timm.training.trainer import Trainer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
PROFILE_PATH = ROOT / "tests" / "fixtures" / "v1" / "profile.json"
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
TINY_STEPS = (HeadFit(), Phase(1, stages=1))
TINY_RECIPE = Recipe("tiny", TINY_STEPS, TINY_STEPS, TINY_STEPS, views=2, pretrained=False)


def write_images(root, count, seed=0, shapes=("disc", "square"), textures=("striped", "dotted")):
    """Write a tree of shape/texture directories, in which both shapes have classes of the same names."""
    random = np.random.default_rng(seed)
    for shape in shapes:
        for texture in textures:
            (directory := root / shape / texture).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                (directory / f"{seed}-{index}.png").write_bytes(synthetic.draw_image(shape, texture, random))
    return root


def have_equal_weights(a, b):
    return all(
        torch.equal(x.cpu(), y.cpu()) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    )


class Workbench:
    """A decoded dataset and a work directory, shared by the models that are trained on them."""

    def __init__(self, data, directory, size=48, precision="fp32", budget_bytes=None):
        self.dataset = LabeledDataset.from_manifest(sources.read_manifest(data))
        self.context, self.size = DistributedContext(precision), (size, size)
        self.cache = TensorCache(directory / "caches", self.context, budget_bytes)
        self.images = decode_dataset(self.dataset, self.size, self.cache)[0]
        self.checkpoint_directory = directory / "checkpoints"

    def create_trainer(self, name="linear_test_resnet", recipe=TINY_RECIPE, seed=0, **options):
        config = TrainingConfig(ModelSpec.parse_name(name), recipe, self.size, seed, ExecutionOptions(**options))
        return Trainer(config, self.images, self.cache, self.checkpoint_directory)

    def train_model(self, *args, indices=slice(None), **kwargs):
        with self.create_trainer(*args, **kwargs) as self.trainer:
            all_indices = np.arange(len(self.dataset.train))
            return algorithm.train_model(self.trainer, self.dataset.hierarchy, all_indices[indices])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=DEVICES)
def module_device(request):
    return torch.device(request.param)


@pytest.fixture
def device(module_device, monkeypatch):
    """Each available device, which training and inference then select by default."""
    monkeypatch.setattr("accelerate.Accelerator.device", module_device)
    monkeypatch.setattr("cfbcnn_timm.inference.predictor.get_default_device", lambda: module_device)
    return module_device


@pytest.fixture
def in_process(device, monkeypatch):
    """Profile in one round, and without the start-up time of a subprocess."""
    monkeypatch.setattr(profiling, "CPU_ROUND_COUNT_BEFORE_TRAINING", 1)
    monkeypatch.setattr(profiling, "ROUND_COUNT", 2)
    monkeypatch.setattr(peak_memory, "measure_in_subprocess", peak_memory.measure_in_process)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), 12)


@pytest.fixture(scope="session")
def unseen_image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("unseen"), 5, seed=1)


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, image_directory):
    directory = tmp_path_factory.mktemp("model")
    cfbcnn_timm.train(image_directory, directory, "cfbcnn_resnet18", image_size=96, epochs=2)
    return directory


@pytest.fixture
def shared_data():
    """The directory of the real datasets, which are not in the repository."""
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real datasets are not in ../shared/data")
    return directory
