"""Times configurations in interleaved rounds, so that a drift in the machine's speed affects them all equally."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from ..data.dataset import LabeledDataset
from ..runtime.devices import synchronize_device
from ..runtime.distributed import DistributedContext
from ..runtime.hashing import compute_hash
from ..training.recipes import ALL_STAGES, PAPER
from . import records
from .options import BenchmarkConfig
from .peak_memory import Footprint, measure_footprint
from .plugins import Plugins
from .profiles import ConfigurationCosts, ModelCost, Profile, Quartiles
from .workload import BATCH_SIZE, ProfileTarget, Workload

ROUND_COUNT = 24
CPU_WARMUP_ROUND_COUNT, GPU_WARMUP_ROUND_COUNT = 1, 10
CPU_ROUND_COUNT_BEFORE_TRAINING = 3  # a round can take minutes
# Other load on the host only adds time, in bursts. The median of all calls would depend on how many calls it affected.
FASTEST_FRACTION, MIN_SAMPLE_COUNT = 0.25, 3
LATENCY_CALL_COUNT = 3  # in each round
IDLE_BYTES_PER_PARAMETER = 32  # fp32 weights, gradients, two moments, and two predictors' plain and packed weights
MAX_MEMORY_FRACTION = 0.7


def profile_configurations(
    options: BenchmarkConfig, names: Sequence[str], dataset: LabeledDataset, context: DistributedContext
) -> Profile:
    """Measure the configurations `names`, and write their profile. A stored one is reused before training.

    A model that ran out of memory is tried again.
    """
    batch_size = math.ceil(options.batch_size / context.world_size) if options.batch_size else BATCH_SIZE
    class_count, targets, plugin_hashes = len(dataset.hierarchy.fine), {}, []
    for name in names:
        spec, recipe, size = options.specs[name], options.base_recipe, (options.image_size,) * 2
        plugin_hashes += Plugins.find_used(spec.pooling, spec.backbones).hash_sources()
        for variant, arguments, stage_count in (
            ("recipe", spec.build_arguments(recipe, size, class_count), spec.count_trainable_stages(recipe)),
            ("paper", spec.build_arguments(PAPER, size, class_count), ALL_STAGES),
        ):
            targets[name, variant] = ProfileTarget(
                arguments, stage_count, batch_size, options.compile, options.cuda_graph
            )
    is_short = context.device.type == "cpu" and not options.profile_only
    round_count = CPU_ROUND_COUNT_BEFORE_TRAINING if is_short else ROUND_COUNT
    inputs = {
        "dataset": dataset.name,
        "class_count": class_count,
        "recipe": options.base_recipe.name,
        "image_size": options.image_size,
        "batch_size": batch_size,
        "round_count": round_count,
        "fastest_fraction": min(1.0, max(FASTEST_FRACTION, MIN_SAMPLE_COUNT / round_count)),
        "device": context.device_name,
        "precision": context.precision,
        "world_size": context.world_size,
    }
    profile = Profile.model_validate(
        {
            **inputs,
            "key": compute_hash(inputs, list(names), list(targets.values()), records.hash_source(), plugin_hashes),
            "command": options.format_profile_command(dataset, names),
            "steps": asdict(options.base_recipe),
            "commit": records.get_git_commit(),
            "versions": records.get_package_versions(),
            "configurations": {},
        }
    )
    path = profile.get_path(Path(options.out))
    stored = context.run_on_main(
        lambda: Profile.read_file(path) if not options.profile_only and path.exists() else None
    )
    if stored and all(costs.recipe for costs in stored.configurations.values()):
        return stored
    costs = dict(zip(targets, measure_costs(list(targets.values()), profile, context), strict=True))
    for name in names:
        profile.configurations[name] = ConfigurationCosts(recipe=costs[name, "recipe"], paper=costs[name, "paper"])
    context.run_on_main(lambda: profile.write_file(Path(options.out)))
    return profile


def measure_costs(
    targets: list[ProfileTarget], profile: Profile, context: DistributedContext
) -> list[ModelCost | None]:
    """Return the cost of each target, or None if it does not fit in memory. Equal networks are measured once."""
    keys = [compute_hash(replace(target, arguments=target.arguments | {"model_name": None})) for target in targets]
    distinct = dict(zip(keys, targets, strict=True))
    footprints = {
        key: footprint
        for key, target in context.show_progress(distinct.items(), "peak memory")
        if (footprint := measure_footprint(target, context))
    }
    # CPU ranks may share one machine's memory.
    max_bytes = MAX_MEMORY_FRACTION * context.memory_bytes / (context.world_size if context.device.type == "cpu" else 1)
    copy_count, holds_activations = min(2, context.world_size), any(target.cuda_graph for target in targets)
    costs, image_count = {}, profile.batch_size * context.world_size
    for group in group_by_memory(footprints, max_bytes / copy_count, holds_activations=holds_activations):
        durations = measure_durations({key: distinct[key] for key in group}, profile.round_count, context)
        for key in group:
            costs[key] = build_cost(footprints[key], durations[key], image_count, profile.fastest_fraction)
        gc.collect()
    return [costs.get(key) for key in keys]


def group_by_memory(
    footprints: dict[str, Footprint], max_bytes: float, *, holds_activations: bool = False
) -> Iterator[list[str]]:
    """Yield consecutive keys whose idle models fit in `max_bytes` together with the peak of any one of them."""
    group: list[str] = []
    for key in footprints:
        members = [footprints[member] for member in (*group, key)]
        idle_bytes = sum(
            IDLE_BYTES_PER_PARAMETER * member.parameter_count + (member.peak_bytes if holds_activations else 0)
            for member in members
        )
        if group and idle_bytes + max(members).peak_bytes > max_bytes:
            yield group
            group = []
        group.append(key)
    if group:
        yield group


def measure_durations(
    targets: dict[str, ProfileTarget], round_count: int, context: DistributedContext
) -> dict[str, dict[str, np.ndarray]]:
    """Return the seconds of each timed call by target and operation. A call lasts as long as its slowest rank."""
    warmup_count = CPU_WARMUP_ROUND_COUNT if context.device.type == "cpu" else GPU_WARMUP_ROUND_COUNT
    calls: list[tuple[str, str, Callable[[], None]]] = []
    durations: dict[tuple[str, str], list[float]] = defaultdict(list)
    # The models share one `forward`, which past this limit would silently run uncompiled.
    with ExitStack() as stack, torch._dynamo.config.patch(recompile_limit=16 * len(targets)):
        for key, target in targets.items():
            workload = stack.enter_context(Workload(target, context))
            calls += [(key, "train", workload.train_batch), (key, "infer", workload.predict_batch)]
            calls += [(key, "latency", workload.predict_image)] * LATENCY_CALL_COUNT
            if context.world_size > 1:  # rank 0 also trains alone, while the others wait
                single_context, train_alone = context.create_single_process_context(), lambda: None
                if context.is_main:
                    train_alone = stack.enter_context(Workload(target, single_context)).train_batch
                calls.append((key, "train_alone", train_alone))
        for index in context.show_progress(range(warmup_count + round_count), "throughput"):
            for key, operation, call in calls:
                context.wait_for_everyone()
                start_time = time.perf_counter()
                call()
                synchronize_device(context.device)
                if index >= warmup_count:
                    durations[key, operation].append(time.perf_counter() - start_time)
    rank_durations = context.all_gather([dict(durations)])
    results: dict[str, dict[str, np.ndarray]] = {key: {} for key in targets}
    for key, operation in durations:
        results[key][operation] = np.max([values[key, operation] for values in rank_durations], axis=0)
    return results


def build_cost(
    footprint: Footprint, durations: dict[str, np.ndarray], image_count: int, fastest_fraction: float
) -> ModelCost:
    """Summarize the `fastest_fraction` of each operation's calls, with `image_count` images in a batch."""
    durations = {name: np.sort(values)[: round(fastest_fraction * len(values))] for name, values in durations.items()}

    def compute_quartiles(values: np.ndarray) -> Quartiles:
        lower, median, upper = (float(f"{value:.4g}") for value in np.percentile(values, [25, 50, 75]))
        return Quartiles(lower=lower, median=median, upper=upper)

    alone = durations.get("train_alone")
    return ModelCost(
        parameters=footprint.parameter_count,
        flops=footprint.flop_count,
        peak_memory_mib=round(footprint.peak_bytes / 2**20),
        train_images_per_s=compute_quartiles(image_count / durations["train"]),
        infer_images_per_s=compute_quartiles(image_count / durations["infer"]),
        latency_ms=compute_quartiles(1000 * durations["latency"]),
        scaling_efficiency=None if alone is None else compute_quartiles(alone / durations["train"]).median,
    )
