"""One optimizer step, for linear, bilinear and coarse-to-fine models."""

import math
from contextlib import ExitStack, nullcontext
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..kernels.depthwise import DepthwiseGradientMode
from ..models.freezing import convert_to_channels_last
from ..models.stages import SingleStageBackbone, Stage
from ..runtime.distributed import DistributedContext
from .checkpoints import Checkpoint
from .config import ExecutionOptions
from .cuda_graph import CudaGraphRunner
from .features import TrainableStages
from .recipes import Phase

WARMUP_FRACTION = 0.15
# Adam's first steps move every weight by the full learning rate, which damages pretrained features in a short phase.
MIN_WARMUP_STEPS = 24


def compute_lr_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, and then cosine annealing."""
    progress = (step + 0.5) / step_count
    annealed = (1 + math.cos(math.pi * max(0, progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2
    return min(progress / WARMUP_FRACTION, (step + 0.5) / MIN_WARMUP_STEPS, annealed)


class TrainStep(ExitStack):
    """The step of one phase, to be called within its `with` block.

    Every call issues the same operations on the same shapes. With AdamW it neither waits for the device nor copies
    from the host, so it can be captured as a CUDA graph. The loss accumulates in `loss_sum`.
    """

    def __init__(
        self, stages: TrainableStages, phase: Phase, context: DistributedContext, options: ExecutionOptions
    ) -> None:
        super().__init__()
        self.stages, self.phase, self.context, self.options = stages, phase, context, options
        device, modules = context.device, list(stages.modules())
        self.is_fused = phase.optimizer == "adamw"  # other optimizers need the learning rate on the host
        convert_to_channels_last(stages).requires_grad_(False).train()
        for module in modules:
            if isinstance(module, _BatchNorm):
                module.train(phase.train_batch_norm)
        body: dict[float, list[nn.Parameter]] = {phase.lr: []}  # by peak learning rate
        for stream in stages.streams:
            for index, stage in enumerate(stream_stages := cast(list[Stage], list(stream.children())), 1):
                peak_lr = phase.lr * phase.layer_decay ** (len(stream_stages) - index)
                body.setdefault(peak_lr, []).extend(stage.get_trainable_parameters(phase.stages))
        groups: list[dict[str, Any]] = [
            {
                "params": [p.requires_grad_() for p in parameters if (p.ndim > 1) == is_decayed],
                "lr": torch.tensor(peak_lr, device=device) if self.is_fused else peak_lr,
                "peak_lr": peak_lr,
                "weight_decay": phase.weight_decay if is_decayed else 0.0,
            }
            for peak_lr, parameters in [*body.items(), (phase.head_lr, list(stages.head.parameters()))]
            for is_decayed in (True, False)
        ]
        # DDP's collectives, and backbones whose forward pass we have not split into stages, may not be capturable.
        is_capturable = context.world_size == 1 and not any(isinstance(m, SingleStageBackbone) for m in modules)
        use_graph = options.cuda_graph and device.type == "cuda" and is_capturable and self.is_fused
        self.graph_runner = CudaGraphRunner() if use_graph else None
        stages.overlap_streams = use_graph and len(stages.streams) > 1 and bool(phase.stages) and not options.compile
        if self.is_fused:
            self.optimizer = create_optimizer_v2(groups, phase.optimizer, fused=True)
        else:
            stages.to(memory_format=torch.contiguous_format)  # some optimizers flatten a weight with `view`
            self.optimizer = create_optimizer_v2([g for g in groups if g["params"]], phase.optimizer, lr=phase.head_lr)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=context.precision == "fp16")
        self.loss_sum = torch.zeros((), device=device)

    def __enter__(self) -> Self:
        dropout, model = self.stages.head.drop, self.stages
        self.callback(setattr, dropout, "p", dropout.p)
        dropout.p = self.phase.dropout
        if self.options.compile:
            torch.compiler.reset()  # otherwise the phases of a run would exceed the recompilation limit
            model = torch.compile(model, dynamic=False)  # type: ignore[assignment]
        self.model: nn.Module = self.enter_context(self.context.wrap_ddp(model))
        return self

    def __call__(self, inputs: list[Tensor], targets: Tensor, weights: Tensor, lr_factor: Tensor) -> None:
        """Train on this rank's part of a batch. The loss `weights` sum to 1 over all ranks."""
        if self.graph_runner:
            self.graph_runner.run_function(self._update_weights, targets, weights, lr_factor, *inputs)
        else:
            self._update_weights(targets, weights, lr_factor, *inputs)

    def _update_weights(self, targets: Tensor, weights: Tensor, lr_factor: Tensor, *inputs: Tensor) -> None:
        context, count = self.context, self.options.accumulation_steps
        is_eager_cpu = context.device.type == "cpu" and not self.options.compile
        micro_batches = zip(*(x.chunk(count) for x in (targets, weights, *inputs)), strict=True)
        for index, (target, weight, *features) in enumerate(micro_batches, 1):
            defer_reduction = context.world_size > 1 and index < count
            with context.accelerator.no_sync(self.model) if defer_reduction else nullcontext():
                with (
                    torch.autocast(
                        context.device.type, context.dtype, context.precision != "fp32", cache_enabled=False
                    ),
                    DepthwiseGradientMode() if is_eager_cpu else nullcontext(),
                ):
                    logits = self.model(features)
                losses = F.cross_entropy(
                    logits.float(), target, reduction="none", label_smoothing=self.phase.label_smoothing
                )
                loss = (losses * weight).sum()
                self.scaler.scale(loss * context.world_size).backward()  # DDP averages the gradients
            self.loss_sum += loss.detach()
        for group in self.optimizer.param_groups:
            if not self.is_fused:
                group["lr"] = lr_factor.item() * group["peak_lr"]
                continue
            torch.mul(lr_factor, group["peak_lr"], out=group["lr"])
            # The fused kernel is always capturable. torch requires this flag during a capture, and warns of it outside.
            group["capturable"] = bool(self.graph_runner) and torch.cuda.is_current_stream_capturing()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def create_checkpoint(self, epoch_count: int) -> Checkpoint:
        is_finished = epoch_count == self.phase.epochs
        optimizer_state = {} if is_finished else self.optimizer.state_dict()["state"]
        return Checkpoint(self.stages.state_dict(), optimizer_state, epoch_count, is_finished, self.scaler.state_dict())

    def load_optimizer_state(self, checkpoint: Checkpoint) -> None:
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": checkpoint.optimizer_state})
        for parameter, state in self.optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):  # the fused kernel assumes the parameter's memory layout
                state[name] = torch.empty_like(parameter).copy_(state[name])
        if checkpoint.scaler_state:
            self.scaler.load_state_dict(checkpoint.scaler_state)
