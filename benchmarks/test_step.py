"""A training step of `cfbcnn_resnet50` with every layer unfrozen, at batch 32 and 150 px, against the plain loop's."""

import pytest
import timm
import torch
import torch.nn.functional as F
from plain import DEVICE, compute_logits
from plain_algorithm import Model, create_backbone

from cfbcnn_timm.runtime.devices import configure_backends
from cfbcnn_timm.runtime.distributed import DistributedContext
from cfbcnn_timm.training.config import ExecutionOptions, ModelSpec
from cfbcnn_timm.training.features import TrainableStages
from cfbcnn_timm.training.recipes import ALL_STAGES, PAPER, Phase
from cfbcnn_timm.training.train_step import TrainStep

STEPS_PER_ROUND = 1 if DEVICE.type == "cpu" else 20
PHASE = Phase(1, ALL_STAGES, lr=2e-6, head_lr=1e-5, weight_decay=0, label_smoothing=0, dropout=0)


def test_unfrozen_step(compare_timings, report_metrics):
    torch.manual_seed(0)
    context, arguments = (
        DistributedContext(),
        ModelSpec.parse_name("cfbcnn_resnet50").build_arguments(PAPER, (150, 150), 81),
    )
    network = timm.create_model(pretrained=True, **arguments).to(DEVICE)
    model = Model([create_backbone("resnet50") for _ in range(2)], 2048, 81, has_paper_head=True)
    model.to(DEVICE, memory_format=torch.channels_last).eval()  # frozen BatchNorm and no dropout, on both sides
    network.head.hidden[-1].p = 0
    with torch.no_grad():
        for target, source in zip(model.head.parameters(), network.head.parameters(), strict=True):
            target.copy_(source)
    groups = [
        {"params": model.streams.parameters(), "lr": PHASE.lr},
        {"params": model.head.parameters(), "lr": PHASE.head_lr},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    x = F.interpolate(torch.randn(32, 3, 12, 12, device=DEVICE), 150, mode="bilinear")
    x = x.to(context.dtype, memory_format=torch.channels_last)
    targets, weights = torch.arange(32, device=DEVICE), torch.full((32,), 1 / 32, device=DEVICE)
    lr_factor, plain_losses = torch.ones((), device=DEVICE), []

    def run_plain_steps():
        for _ in range(STEPS_PER_ROUND):
            loss = F.cross_entropy(compute_logits(model, x), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            plain_losses.append(loss.detach())

    with TrainStep(
        TrainableStages(network, ALL_STAGES), PHASE, context, ExecutionOptions(cuda_graph=True)
    ) as train_step:

        def run_our_steps():
            with configure_backends():
                for _ in range(STEPS_PER_ROUND):
                    train_step([x, x], targets, weights, lr_factor)

        compare_timings(run_our_steps, plain=run_plain_steps)
    actual = plain_losses[0].item() - train_step.loss_sum.item() / len(plain_losses)
    expected = (plain_losses[0] - torch.stack(plain_losses).mean()).item()
    report_metrics(steps_per_round=STEPS_PER_ROUND, our_mean_loss_decrease=actual, plain_mean_loss_decrease=expected)
    assert expected > 0 and actual == pytest.approx(expected, rel=0.1)
