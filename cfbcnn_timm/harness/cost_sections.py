"""The leaderboard's costs: a section for each profile."""

from collections.abc import Sequence

from .profiles import ModelCost, Profile, Quartiles
from .results import describe_hardware
from .table_one import IMAGE_SIZE, TABLE_ONE
from .tables import Section, Table, create_cells, format_value

CAPTIONS = {
    "recipe": "The recipe's model, with the recipe's trainable layers.",
    "paper": "The paper's model: its head, no shared stages, all layers trainable.",
}


def build_cost_sections(profiles: Sequence[Profile]) -> list[Section]:
    ordered = sorted(profiles, key=lambda profile: (-len(profile.configurations), profile.name))
    return list(map(_build_section, ordered))


def _build_section(profile: Profile) -> Section:
    tables = []
    for variant, caption in CAPTIONS.items():
        rows = []
        for config, costs in profile.configurations.items():
            result = TABLE_ONE.get(config) if variant == "paper" and profile.image_size == IMAGE_SIZE else None
            cells = _format_cost(cost) if (cost := getattr(costs, variant)) else {"Memory (MiB)": "out of memory"}
            cited = {"Paper's parameters (cited)": str(result.million_parameters)} if result else {}
            rows.append({"Configuration": config, **cells, **cited})
        tables.append(Table(create_cells(rows), caption, is_collapsed=variant == "paper"))
    calls = "all calls" if profile.fastest_fraction == 1 else f"the fastest {profile.fastest_fraction:.0%} of the calls"
    description = (
        f"Measured on {describe_hardware(profile)}, with {profile.class_count} classes and a batch of "
        f"{profile.batch_size} per device. Timings are the median and quartiles of {calls} in {profile.round_count} "
        "interleaved rounds. FLOPs and latency are for one image, and memory is the peak in training."
    )
    title = f"Costs: {profile.recipe} recipe, {profile.image_size} px"
    return Section(title, description, tables, command=profile.command)


def _format_cost(cost: ModelCost) -> dict[str, str]:
    def format_quartiles(quartiles: Quartiles) -> str:
        digit_count = 2 if quartiles.median < 10 else 1 if quartiles.median < 100 else 0
        values = quartiles.median, quartiles.lower, quartiles.upper
        return "{} ({} to {})".format(*(f"{value:.{digit_count}f}" for value in values))

    return {
        "Parameters (M)": f"{cost.parameters / 1e6:.1f}",
        "GFLOPs": f"{cost.flops / 1e9:.2f}",
        "Memory (MiB)": str(cost.peak_memory_mib),
        "Training (images/s)": format_quartiles(cost.train_images_per_s),
        "Inference (images/s)": format_quartiles(cost.infer_images_per_s),
        "Latency (ms)": format_quartiles(cost.latency_ms),
        "Scaling efficiency": format_value(cost.scaling_efficiency, ".2f"),
    }
