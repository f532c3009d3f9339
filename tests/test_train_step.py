import copy
from dataclasses import replace
from itertools import pairwise

import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import TINY_RECIPE, Workbench, have_equal_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cfbcnn_timm.data.sampling import build_batch_schedule
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training import trainer
from cfbcnn_timm.training.config import ExecutionOptions
from cfbcnn_timm.training.features import TrainableStages
from cfbcnn_timm.training.recipes import ALL_STAGES, Phase
from cfbcnn_timm.training.train_step import TrainStep

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
HOST_OPERATIONS = {"_local_scalar_dense", "lift_fresh", "lift_fresh_copy", "equal", "is_nonzero"}


class OperationRecorder(TorchDispatchMode):
    """Records each operation with its input shapes, and lists those that involve the host."""

    def __init__(self):
        super().__init__()
        self.operations, self.host_operations = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        self.operations.append((str(func), [tuple(x.shape) for x in tensors]))
        is_data_dependent = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
        if is_data_dependent or func.overloadpacket.__name__ in HOST_OPERATIONS or len({x.device for x in tensors}) > 1:
            self.host_operations.append((len(self.operations), str(func)))
        return result


@pytest.mark.parametrize(
    "function", [torch.Tensor.item, torch.nonzero, lambda x: torch.tensor([1.0]), lambda x: x[x > 0]]
)
def test_recorder_detects_host_operations(function):
    x = torch.ones(1)
    with OperationRecorder() as recorder:
        function(x)
    assert recorder.host_operations


@pytest.mark.parametrize(
    ("name", "stage_count", "view_count", "precision", "accumulation_steps"),
    [
        ("bcnn_test_resnet", ALL_STAGES, 0, "bf16", 1),
        ("bcnn_test_resnet@full", 1, 2, "fp16", 2),
        ("bcnn_test_vit+test_convnext@compact", 2, 0, "fp32", 1),
        ("linear_test_efficientnet", 0, 0, "fp32", 1),
    ],
)
def test_every_step_issues_same_operations_without_host(
    device, image_directory, tmp_path, monkeypatch, name, stage_count, view_count, precision, accumulation_steps
):
    """An interval runs from one step's end to the next one's, so it includes loading and augmenting a batch."""
    monkeypatch.setattr("cfbcnn_timm.training.features.get_frozen_batch_size", lambda *_: 10)
    recorder, step_ends, call = OperationRecorder(), [], TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda *args: (call(*args), step_ends.append(len(recorder.operations))))
    steps = (Phase(1, stage_count, batch_size=10, dropout=0.2 * ("full" not in name)),)
    recipe = replace(TINY_RECIPE, linear=steps, bilinear=steps, views=view_count)
    bench = Workbench(image_directory, tmp_path, 32, precision)
    with recorder:
        bench.train_model(name, recipe, accumulation_steps=accumulation_steps, cuda_graph=False)
    intervals = [recorder.operations[start:end] for start, end in pairwise(step_ends)]
    assert len(intervals) == 4 and all(
        interval == intervals[0] for interval in intervals
    )  # batches of 10, 10, 10, 9, 9
    assert any("grid_sampler" in operation for operation, _ in intervals[0]) == (stage_count > 1)
    assert [entry for entry in recorder.host_operations if step_ends[0] < entry[0] <= step_ends[-1]] == []


@pytest.mark.parametrize("layer_decay", [1.0, 0.5])
def test_step_is_plain_adamw_on_unpadded_batch(device, layer_decay):
    network = timm.create_model("cfbcnn", backbones=["test_resnet"] * 2, num_classes=3, img_size=32, device=device)
    reference = copy.deepcopy(network.double().eval())
    x, labels = torch.randn(7, 3, 32, 32, device=device).double(), torch.arange(7, device=device) % 3
    phase = Phase(1, ALL_STAGES, lr=1e-3, head_lr=1e-3, weight_decay=0, dropout=0, layer_decay=layer_decay)
    rows, weights = build_batch_schedule(torch.arange(7).numpy(), 7, rank=0, world_size=1, accumulation_steps=3)
    groups = [
        {"params": stage.parameters(), "factor": layer_decay**depth}
        for stream in reference.streams
        for depth, stage in enumerate(reversed(stream))
    ]
    optimizer = torch.optim.AdamW([*groups, {"params": reference.head.parameters(), "factor": 1}], weight_decay=0)
    stages, options = TrainableStages(network, ALL_STAGES), ExecutionOptions(accumulation_steps=3, cuda_graph=True)
    with TrainStep(stages, phase, DistributedContext("fp32"), options) as train_step:
        for lr_factor in (1.0, 0.25, 0.5, 0.125):
            train_step(
                [x[rows[0]]] * 2,
                labels[rows[0]],
                torch.tensor(weights[0]).to(device),
                torch.tensor(lr_factor).to(device),
            )
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * lr_factor * group["factor"]
            optimizer.zero_grad()
            F.cross_entropy(reference(x), labels, label_smoothing=0.1).backward()
            optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=2e-5, rtol=0)


@requires_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["cfbcnn_test_resnet", "bcnn_test_convnext@mpncov", "bcnn_test_resnet@full"])
def test_cuda_graph_matches_eager_bit_for_bit(image_directory, tmp_path, monkeypatch, name, precision):
    replay_calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replay_calls.append(replay(graph)))
    steps = (Phase(2, 0, batch_size=10), Phase(2, ALL_STAGES, batch_size=10, train_batch_norm=True))
    recipe, networks = replace(TINY_RECIPE, linear=steps, bilinear=steps, joint=steps, views=0), []
    for cuda_graph in (False, True):
        bench = Workbench(image_directory, tmp_path / str(cuda_graph), 64, precision)
        networks.append(bench.train_model(name, recipe, cuda_graph=cuda_graph))
        assert bool(replay_calls) == cuda_graph
    assert have_equal_weights(*networks)


def test_gpu_checkpoints_are_rate_limited(device, image_directory, tmp_path, monkeypatch):
    saved_epochs, save = [], trainer.Trainer.save_checkpoint
    monkeypatch.setattr(
        trainer.Trainer, "save_checkpoint", lambda *args: (saved_epochs.append(args[2].epoch_count), save(*args))
    )
    Workbench(image_directory, tmp_path, 32).train_model(recipe=replace(TINY_RECIPE, linear=(Phase(3, 0),)))
    assert saved_epochs == ([1, 2, 3] if device.type == "cpu" else [3])


@pytest.mark.long
def test_compiled_step_matches_eager(device, image_directory, tmp_path):
    recipe = replace(TINY_RECIPE, linear=(Phase(2, 1, dropout=0, batch_size=16),))
    eager, compiled = (
        Workbench(image_directory, tmp_path / str(enabled)).train_model(recipe=recipe, compile=enabled)
        for enabled in (False, True)
    )
    torch.testing.assert_close(compiled.head.state_dict(), eager.head.state_dict(), atol=1e-5, rtol=0)
