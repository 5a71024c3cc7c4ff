"""Sets our figures and MemTracker's beside the published ones, as tables and as a verdict."""

import statistics
from collections.abc import Iterable

from published import Row

MEDIAN_TARGET, WORST_TARGET = 0.005, 0.03

# By row's name: the peak in MiB, or why there is none.
Figures = dict[str, float | str]


def errors(rows: Iterable[Row], figures: Figures) -> dict[str, float]:
    """The signed, relative error of each row that has a figure."""
    found = ((row, figures.get(row.name)) for row in rows)
    return {row.name: mib / row.mib - 1 for row, mib in found if isinstance(mib, float)}


def median_and_worst(signed: dict[str, float]) -> tuple[float, str]:
    """The median size of the errors, and the name of the row with the largest."""
    return statistics.median(map(abs, signed.values())), max(signed, key=lambda name: abs(signed[name]))


def is_held_to_target(row: Row) -> bool:
    return row.source.measure == "allocated" and not row.source.gap


def failures(rows: list[Row], figures: Figures) -> list[str]:
    """Every row needs a figure. Only those with a script and fixed shapes must meet the target."""
    signed = errors(rows, figures)
    found = [f"{row.name} has no figure: {figures.get(row.name, 'not run')}" for row in rows if row.name not in signed]
    held = errors(filter(is_held_to_target, rows), figures)
    found += [
        f"{name} is off by {off:+.2%}, over {WORST_TARGET:.0%}" for name, off in held.items() if abs(off) > WORST_TARGET
    ]
    if held and (median := median_and_worst(held)[0]) > MEDIAN_TARGET:
        found.append(f"The median error is {median:.2%}, over {MEDIAN_TARGET:.1%}")
    return found


def summary(rows: list[Row], tools: dict[str, Figures]) -> list[list[str]]:
    groups = {
        "A script and fixed shapes": [row for row in rows if is_held_to_target(row)],
        "With a gap: allocated or requested": [
            row for row in rows if row.source.gap and row.source.measure in ("allocated", "requested")
        ],
        "With a gap: reserved or nvidia-smi": [row for row in rows if row.source.measure in ("reserved", "nvidia-smi")],
    }
    lines = [["Rows", "Tool", "Ran", "Median error", "Worst", "Worst row"]]
    for title, group in groups.items():
        for tool, figures in tools.items() if group else []:
            cells = ["", "", ""]
            if signed := errors(group, figures):
                median, worst = median_and_worst(signed)
                cells = [f"{median:.2%}", f"{signed[worst]:+.2%}", worst]
            lines.append([title, tool, f"{len(signed)} of {len(group)}", *cells])
    return lines


def details(rows: list[Row], tools: dict[str, Figures]) -> list[list[str]]:
    lines = [["Row", "Card", "Peak", "Gap", "Published, MiB", *tools]]
    for row in rows:
        source = row.source
        line = [
            f"[{row.name}]({source.url})",
            source.card,
            source.measure,
            "yes" if source.gap else "",
            f"{row.mib:,.1f}",
        ]
        for figures in tools.values():
            off = errors([row], figures).get(row.name)
            line.append(f"{off:+.2%}" if off is not None else "cannot run" if row.name in figures else "not run")
        lines.append(line)
    return lines


def markdown(lines: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(line) + " |" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])
