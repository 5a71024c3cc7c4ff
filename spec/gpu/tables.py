"""Lays out the bundle's measurements as Markdown tables."""

from typing import Any

ALLOCATORS = ["moonpool", "native", "expandable", "cudaMallocAsync", "tight card"]
TRAINING = {
    "first_pass_ms": "Step with new shapes, ms",
    "step_ms": "Step with known shapes, ms",
    "live_mib": "Peak allocated, MiB",
    "reserved_mib": "Peak reserved, MiB",
    "card_mib": "Most of the card in use after a step, MiB",
    "cached_us": "`torch.empty` and its free, cached, us",
    "grow_ms": "Growing by 1 GiB in blocks of 64 MiB, ms",
    "release_ms": "`empty_cache` of that GiB, ms",
}
WORKLOADS = {
    "step_ms": "Mean step after the first, ms",
    "live_mib": "Peak allocated, MiB",
    "reserved_mib": "Peak reserved, MiB",
    "outside_mib": "Card in use outside the allocator, MiB",
    "retries": "Retries",
    "driver_calls": "Driver calls",
    "driver_ms": "In the driver after the first step, ms",
    "host_waits": "Waits for the GPU",
}


def cell(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def table(title: str, columns: list[str], rows: dict[str, list[Any]]) -> str:
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *map(cell, values)] for name, values in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("| " + " | ".join(map(str.ljust, line, widths)) + " |\n" for line in lines)


def runs_table(name: str, labels: dict[str, str], figures: dict[str, dict[str, Any]]) -> str:
    """One job, with a column for each allocator that it ran under."""
    runs = {column: figures[job] for column in ALLOCATORS if (job := f"{name}: {column}") in figures}
    rows = {
        label: [run.get(key, "" if "live_mib" in run else "failed") for run in runs.values()]
        for key, label in labels.items()
        if any(key in run for run in runs.values())
    }
    return table(name, list(runs), rows) if rows else ""


def cost_table(title: str, rows: dict[str, dict[str, float]]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    return table(title, columns, {name: [row.get(column, "") for column in columns] for name, row in rows.items()})


def render(figures: dict[str, dict[str, Any]], fake: bool) -> str:
    parts = ["\nThe GPU is fake: these times are the host's own work, and not a GPU's.\n" if fake else "\n"]
    answers = figures.get("answers", {})
    if rows := answers.get("differences"):
        parts.append(table("Where the fake differs", ["Driver", "Fake"], rows))
    if rows := answers.get("against_the_header"):
        parts.append(table("Answers against cuda.h", ["cuda.h", "Driver", "Fake"], rows))
    parts += [cost_table(title, rows) for title, rows in figures.get("costs", {}).items()]
    parts += [cost_table(title, rows) for job in figures.values() for title, rows in job.get("tables", {}).items()]
    for name in dict.fromkeys(job.split(": ")[0] for job in figures):
        parts.append(runs_table(name, TRAINING if name in ("gpt", "conv_net") else WORKLOADS, figures))
    return "\n".join(filter(None, parts))
