"""Runs a recipe's steps on a network. A step that an earlier run or another model has finished is loaded instead."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from timm.utils import distribute_bn
from torch import Tensor

from ..data.image_store import ImageStore, get_training_size
from ..data.sampling import ViewSampler, build_batch_schedule, compute_sample_weights
from ..data.tensor_cache import TensorCache
from ..data.tensor_store import SubsetTensorStore, TensorStore
from ..models.network import Network
from ..runtime.devices import check_memory_capacity, configure_backends
from ..runtime.errors import UserError
from ..runtime.hashing import compute_hash, derive_seed, hash_weights
from .checkpoints import Checkpoint, CheckpointWriter
from .config import TrainingConfig
from .features import FrozenFeatures, TrainableStages, describe_architecture, extract_descriptors
from .progress import TrainingProgress
from .recipes import HeadFit, Phase, Steps, count_trainable_stages
from .ridge import count_ridge_views, select_ridge_samples, solve_ridge
from .train_step import TrainStep, compute_lr_factor

# An epoch on a GPU can be shorter than the write of its checkpoint. On a CPU, every epoch is saved.
GPU_CHECKPOINT_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class TrainingTask:
    network: Network
    level: np.ndarray  # the target of each fine class
    sample_indices: np.ndarray  # the images to train on
    steps: Steps
    description: str
    is_joined: bool = False  # whether the streams come from trained classifiers
    replica_index: int = 0  # replicas sample the images in different orders, and so diverge


@dataclass(frozen=True)
class StepRun:
    """One step of a task. `checkpoint` holds its progress, and `key` covers everything that its result depends on."""

    task: TrainingTask
    sampler: ViewSampler
    view_count: int  # of cached views, or 0 if every sample is augmented anew
    seed_namespace: tuple[int, ...]
    key: str
    checkpoint: Checkpoint

    def record_stores(self, stores: Iterable[TensorStore]) -> None:
        for store in stores:
            self.checkpoint.durations_seconds.setdefault(store.key, store.duration_seconds)


class Trainer:
    """Trains the networks of one model. Leaving its `with` block waits for the last checkpoint to be written.

    `durations_seconds` has an entry for each store and step that the model needs, whichever run computed it.
    """

    def __init__(
        self, config: TrainingConfig, images: ImageStore, cache: TensorCache, checkpoint_directory: Path
    ) -> None:
        self.config, self.images, self.cache, self.checkpoint_directory = config, images, cache, checkpoint_directory
        self.context, self.writer = cache.context, CheckpointWriter()
        self.durations_seconds: dict[str, float] = {}
        self.progress = TrainingProgress(self.context.log_metrics)
        self.descriptors_key = ""  # of the one store of bilinear descriptors that is kept

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.writer.wait_for_write()
        if not exception[0]:
            self.keep_descriptors("")

    def keep_descriptors(self, key: str) -> None:
        """Keep the store `key` for the next step, and remove the one that was kept before."""
        if self.descriptors_key not in ("", key):
            self.cache.remove_store(self.descriptors_key)
        self.descriptors_key = key

    def train_network(self, task: TrainingTask) -> Network:
        """Train `task.network` in place, and return it in eval mode on the device."""
        network, recipe = task.network, self.config.recipe
        output_size, input_size = max(network.head.parameters(), key=Tensor.numel).shape
        check_memory_capacity(input_size, output_size, self.context.device, copy_count=4)  # with gradient and moments
        if network.trunk and count_trainable_stages(task.steps) > len(network.streams[0]):  # type: ignore[arg-type]
            raise UserError(f"the {recipe.name} recipe trains stages that this model's streams share")
        stage_count = self.count_uncached_stages(task.steps)
        with configure_backends():
            view_count = self.count_cached_views(network.to(self.context.device), stage_count)
            for index in range(len(task.steps)):
                self.run_recipe_step(task, index, stage_count, view_count)
        return network.eval().requires_grad_(True)

    def count_uncached_stages(self, steps: Steps) -> int:
        """With one boundary for the whole recipe, every step of every model uses the same cached features."""
        return count_trainable_stages(steps + self.config.recipe.linear)

    def count_cached_views(self, network: Network, stage_count: int) -> int:
        if not (view_count := self.config.recipe.views):
            return 0
        features = FrozenFeatures(network, stage_count, self.context)
        return features.count_cacheable_views(view_count, len(self.images.split), self.config.image_size)

    def create_sampler(self, *, for_fine_tuning: bool = False) -> ViewSampler:
        """For fine-tuning, images are decoded again at the recipe's size, since small crops of large ones alias."""
        config, images, size = self.config, self.images, self.config.image_size
        if for_fine_tuning and (scale := config.tuning_scale) < 1:
            size = round(size[0] * scale), round(size[1] * scale)
            images = images.resize_images(get_training_size(size), self.cache)
        return ViewSampler(images, config.recipe.augmentation, size, config.seed, self.context.device)

    def run_recipe_step(self, task: TrainingTask, index: int, stage_count: int, view_count: int) -> None:
        network, step, context = task.network, task.steps[index], self.context
        sampler = self.create_sampler(for_fine_tuning=isinstance(step, Phase) and network.accepts_any_image_size())
        namespace = (task.is_joined, index, task.replica_index) if task.replica_index else (task.is_joined, index)
        data = [
            sampler.images.pixels.key,
            task.sample_indices,
            task.level,
            sampler.augmentation,
            sampler.size,
            view_count,
        ]
        model = [hash_weights(network), describe_architecture(network), stage_count]
        key = compute_hash(data, model, step, namespace, sampler.seed, context.precision)

        stages = TrainableStages(network, step.stages if isinstance(step, Phase) else 0)
        run = StepRun(task, sampler, view_count, namespace, key, self.load_checkpoint(key, stages))
        run.record_stores([sampler.images.pixels])
        checkpoint, progress = run.checkpoint, self.progress
        loaded_fraction = checkpoint.epoch_count / step.epochs if isinstance(step, Phase) else checkpoint.is_finished
        progress.start_stage(key, task.description, checkpoint.metrics, loaded_fraction)
        if not checkpoint.is_finished:
            if isinstance(step, HeadFit):
                self.fit_head(run, step, stages, stage_count)
            else:
                self.run_fine_tuning_phase(run, step, stages)
            outcome = "head fitted"
            if isinstance(step, Phase):
                outcome = f"trained to epoch {step.epochs}, loss {checkpoint.metrics[-1]['loss']:.3f}"
            context.log_info(f"{progress.title}: {outcome}; {progress.format_estimate(1)}")
        self.durations_seconds = run.checkpoint.durations_seconds | self.durations_seconds

    def load_checkpoint(self, key: str, stages: TrainableStages) -> Checkpoint:
        """Return the checkpoint of `key` with its weights loaded into `stages`, or an empty one if there is none."""
        path = self.checkpoint_directory / f"{key}.safetensors"
        if not self.context.run_on_main(lambda: self.writer.has_checkpoint(path)):
            return Checkpoint({})
        checkpoint = Checkpoint.load_file(path)
        stages.load_state_dict(checkpoint.weights)
        self.context.wait_for_everyone()  # the file must not be replaced while a rank reads it
        return checkpoint

    def save_checkpoint(self, run: StepRun, checkpoint: Checkpoint, start_time: float) -> None:
        """Save `checkpoint`, and add the time since `start_time` to the step's duration."""
        weights = [tensor for tensor in checkpoint.weights.values() if tensor.is_floating_point()]
        if not torch.nn.utils.get_total_norm(weights).isfinite():
            raise UserError(f"the weights are not finite in {run.task.description}")
        checkpoint.durations_seconds = durations = run.checkpoint.durations_seconds
        checkpoint.metrics = run.checkpoint.metrics
        durations[run.key] = durations.get(run.key, 0) + time.perf_counter() - start_time
        if self.context.is_main:
            self.writer.submit_checkpoint(checkpoint, self.checkpoint_directory / f"{run.key}.safetensors")

    def compute_descriptors(self, network: Network, stage_count: int, view_count: int) -> list[TensorStore]:
        """Return the descriptors of up to `view_count` views of every image, and the stores that they came from.

        Row `view * image count + i` is of image `i`. Held-out images are included, since the last fit needs them.
        """
        cached_view_count = self.count_cached_views(network, stage_count)
        views, rows = select_ridge_samples(self.create_sampler(), view_count, cached_view_count)
        features = FrozenFeatures(network, stage_count, self.context)
        if cached_view_count:
            features.cache_features(views, self.cache)
        descriptors = extract_descriptors(network, stage_count, features, views, rows, self.cache, self.progress.title)
        if len(network.streams) > 1:  # a single stream's descriptors are small, and serve every level of labels
            self.keep_descriptors(descriptors.key)
        return [descriptors, *features.stores.values()]

    def fit_head(self, run: StepRun, fit: HeadFit, stages: TrainableStages, stage_count: int) -> None:
        task, image_count = run.task, len(self.images.split)
        descriptors, *feature_stores = self.compute_descriptors(task.network, stage_count, fit.views)
        run.record_stores([descriptors, *feature_stores])
        start_time = time.perf_counter()
        view_count = count_ridge_views(image_count, fit.views, run.view_count)
        rows = (image_count * np.arange(view_count)[:, None] + task.sample_indices).ravel()
        labels = self.images.split.labels[task.sample_indices]
        weight, bias = solve_ridge(
            SubsetTensorStore(descriptors, rows),
            np.tile(task.level[labels], view_count),
            task.network.num_classes,
            np.tile(compute_sample_weights(labels, fit.balance), view_count),
            fit.ridge * view_count,  # more views of an image must not weaken the penalty
            self.context,
            stages.descriptor.part_sizes,
        )
        stages.head.fc.load_state_dict({"weight": weight.mul_(fit.gain).T, "bias": fit.gain * bias})
        self.save_checkpoint(run, Checkpoint(stages.state_dict(), is_finished=True), start_time)

    def run_fine_tuning_phase(self, run: StepRun, phase: Phase, stages: TrainableStages) -> None:
        task, context, options, device = run.task, self.context, self.config.execution, self.context.device
        image_indices = run.sampler.sample_epoch_indices(
            task.sample_indices, phase.epochs, phase.balance, run.seed_namespace
        )
        views, epoch_rows = run.sampler.assign_views(image_indices, run.view_count, run.seed_namespace)
        view_targets = task.level[self.images.split.labels[views.image_indices]]
        features = FrozenFeatures(task.network, phase.stages, context)
        # Views that occur once are worth caching only after a whole pretrained stream, which other models share.
        if run.view_count or not (task.is_joined or phase.stages):
            features.cache_features(views, self.cache)
        run.record_stores(features.stores.values())

        start_time, first_epoch = time.perf_counter(), run.checkpoint.epoch_count
        steps_per_epoch = math.ceil(len(task.sample_indices) / phase.batch_size)
        step_count = steps_per_epoch * phase.epochs
        lr_factors = torch.tensor([compute_lr_factor(i, step_count) for i in range(step_count)], device=device)
        sharding = {
            "rank": context.rank,
            "world_size": context.world_size,
            "accumulation_steps": options.accumulation_steps,
        }
        seed = derive_seed(self.config.seed, "dropout", run.seed_namespace)
        checkpoint_interval = 0 if device.type == "cpu" else GPU_CHECKPOINT_INTERVAL_SECONDS
        with (
            TrainStep(stages, phase, context, options) as train_step,
            context.show_progress(
                None, self.progress.title, total=step_count, initial=first_epoch * steps_per_epoch
            ) as bar,
        ):
            if first_epoch:
                train_step.load_optimizer_state(run.checkpoint)
            loss_text = ""
            for epoch in range(first_epoch, phase.epochs):
                epoch_start_time = time.perf_counter()
                torch.manual_seed(seed + epoch * context.world_size + context.rank)
                rows, loss_weights = build_batch_schedule(epoch_rows[epoch], phase.batch_size, **sharding)
                targets, weights = (torch.from_numpy(x).to(device) for x in (view_targets[rows], loss_weights))
                for index, inputs in enumerate(features.iterate_batches(views, list(rows))):
                    train_step(inputs, targets[index], weights[index], lr_factors[epoch * steps_per_epoch + index])
                    estimate = self.progress.format_estimate((epoch + (index + 1) / steps_per_epoch) / phase.epochs)
                    bar.set_postfix_str(loss_text + estimate, refresh=False)
                    bar.update()
                loss = context.all_reduce_sum(train_step.loss_sum).item() / steps_per_epoch
                train_step.loss_sum.zero_()
                if not math.isfinite(loss):
                    raise UserError(f"the loss is not finite in epoch {epoch + 1} of {task.description}")
                loss_text = f"loss {loss:.3f}, "
                lr_factor = lr_factors.view(phase.epochs, -1)[epoch].mean().item()
                metrics = {
                    "epoch": epoch + 1,
                    "loss": loss,
                    "lr": lr_factor * phase.lr if phase.stages else 0.0,
                    "images_per_s": len(task.sample_indices) / (time.perf_counter() - epoch_start_time),
                    "head_lr": lr_factor * phase.head_lr,
                }
                run.checkpoint.metrics.append(metrics)
                self.progress.add_epoch(metrics)
                if phase.train_batch_norm and context.world_size > 1:
                    distribute_bn(stages, context.world_size, reduce=True)
                # Only AdamW's state is known to consist of tensors, which is all that a checkpoint can hold.
                is_due = train_step.is_fused and time.perf_counter() - start_time >= checkpoint_interval
                if epoch + 1 == phase.epochs or is_due:
                    self.save_checkpoint(run, train_step.create_checkpoint(epoch + 1), start_time)
                    start_time = time.perf_counter()
