"""The operations that a profile measures: a training step and inference, from decoded pixels."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import timm
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..inference.predictor import Predictor
from ..runtime.devices import configure_backends
from ..runtime.distributed import DistributedContext
from ..training.config import ExecutionOptions
from ..training.features import FrozenFeatures, TrainableStages
from ..training.recipes import Phase
from ..training.train_step import TrainStep

BATCH_SIZE = 32


@dataclass(frozen=True)
class ProfileTarget:
    arguments: dict[str, Any]  # for `timm.create_model`
    trainable_stage_count: int
    batch_size: int = BATCH_SIZE  # for each device
    compile: bool = ExecutionOptions.compile
    cuda_graph: bool = ExecutionOptions.cuda_graph


class Workload(ExitStack):
    """The trainer's own step and the predictor, within a `with` block. Random weights affect neither."""

    def __init__(self, target: ProfileTarget, context: DistributedContext) -> None:
        super().__init__()
        self.target, self.context = target, context
        device, batch_size = context.device, target.batch_size
        self.network = network = timm.create_model(**target.arguments, device=device)
        self.pixels = torch.randint(256, (batch_size, *network.img_size, 3), dtype=torch.uint8, device=device)
        self.labels = torch.randint(network.num_classes, (batch_size,), device=device)
        self.loss_weights = torch.full((batch_size,), 1 / (batch_size * context.world_size), device=device)
        self.lr_factor = torch.tensor(0.01, device=device)
        self.features = FrozenFeatures(network, target.trainable_stage_count, context)
        self.stages = TrainableStages(network, target.trainable_stage_count)
        self.predictors: dict[int, Predictor] = {}

    def __enter__(self) -> Self:
        target = self.target
        options = ExecutionOptions(compile=target.compile, cuda_graph=target.cuda_graph)
        self.enter_context(configure_backends())
        step = TrainStep(self.stages, Phase(1, target.trainable_stage_count), self.context, options)
        self.train_step = self.enter_context(step)
        return self

    def get_predictor(self, batch_size: int) -> Predictor:
        """Each batch size has its own predictor, since a change of shape would repack the weights in a timed call."""
        if batch_size not in self.predictors:
            context = self.context
            self.predictors[batch_size] = Predictor(self.network, device=context.device, precision=context.precision)
        return self.predictors[batch_size]

    def train_batch(self) -> None:
        outputs = self.features.extract_outputs(self.pixels.permute(0, 3, 1, 2))
        self.train_step(self.features.arrange_inputs(outputs), self.labels, self.loss_weights, self.lr_factor)

    def predict_batch(self) -> None:
        self.get_predictor(len(self.pixels)).compute_logits(self.pixels)

    def predict_image(self) -> None:
        self.get_predictor(1).compute_logits(self.pixels[:1])

    @torch.no_grad()
    def count_flops(self) -> int:
        """Count one image's convolutions and matrix products, with two operations for a multiply-add."""
        network, image = self.network.eval(), self.pixels[:1].permute(0, 3, 1, 2).float()
        # The counter has no formula for the CPU's fused attention, or for the fused head's oneDNN products.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            network.head.fc(network.forward_head(network.forward_features(image), pre_logits=True))
        return counter.get_total_flops()
