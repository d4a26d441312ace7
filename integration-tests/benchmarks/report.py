"""Markdown tables, and the race's figures as a table and a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

FRESHET = "Freshet"
CLUSTER = "Freshet 3 + 3"
POSTGRES = "PostgreSQL"

# The measured figures by system, and then by step.
Figures = dict[str, dict[str, float]]

STEPS = {
    "load": "Load the CSV file",
    "upsert": "Upsert 10 batches",
    "delta": "Read their net change",
    "consume": "Consume it into a copy",
    "cycle": "Upsert and consume 1,000 rows",
    "scan": "GROUP BY",
    "commits_32": "Commits, 32 clients",
    "commits_1": "Commits, 1 client",
}
COLOURS = {FRESHET: "#0b6e99", CLUSTER: "#7fbfdc"}
PEER_COLOUR = "#a8a8a8"


def markdown(rows: Iterable[Sequence[str]]) -> str:
    """A table whose first row holds the headings."""
    headings, *body = rows
    lines = [headings, ["---"] * len(headings), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def is_rate(step: str) -> bool:
    return step.startswith("commits")


def spelled(step: str, value: float) -> str:
    if is_rate(step):
        return f"{value:,.0f}/s"
    return f"{value:#.3g} s" if value >= 1 else f"{value * 1000:.0f} ms"


def of_step(figures: Figures, step: str) -> dict[str, float]:
    return {system: steps[step] for system, steps in figures.items() if step in steps}


def lead(figures: Figures, step: str) -> str:
    """How many times as fast as the best peer one Freshet process is."""
    peers = of_step(figures, step)
    own = peers.pop(FRESHET, None)
    peers.pop(CLUSTER, None)
    if own is None or not peers:
        return ""
    ratio = own / max(peers.values()) if is_rate(step) else min(peers.values()) / own
    return f"{ratio:.2f}"


def table(figures: Figures) -> str:
    rows = [["Step", *figures, "Times the best peer's speed"]]
    for step, title in STEPS.items():
        cells = [spelled(step, steps[step]) if step in steps else "" for steps in figures.values()]
        rows.append([title, *cells, lead(figures, step)])
    return markdown(rows)


def chart(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(9, 7), layout="constrained")
    panels = figure.subplots(len(STEPS) // 2, 2, squeeze=False).flat
    for panel, (step, title) in zip(panels, STEPS.items(), strict=True):
        values = of_step(figures, step)
        colours = [COLOURS.get(system, PEER_COLOUR) for system in values]
        bars = panel.barh(list(values), list(values.values()), color=colours)
        panel.bar_label(bars, [spelled(step, value) for value in values.values()], padding=3)
        better = "longer" if is_rate(step) else "shorter"
        panel.set_title(f"{title} ({better} is better)", loc="left", fontsize=10)
        panel.set(xticks=[], ylim=(len(figures) - 0.5, -0.5))
        panel.margins(x=0.25)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": FRESHET}):
        figure.savefig(path, metadata={"Date": None})
