"""Draws commit latency: its distributions, and its growth with the event rate."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from rows import latencies, summary
from systems import Tidelog


def draw(results, path):
    """A panel for each scenario, and in it a curve for each system."""
    scenarios = list(dict.fromkeys(scenario for _, scenario in results))
    names = list(dict.fromkeys(system.name for system, _ in results))
    figure = Figure(figsize=(10, 3.2 * len(scenarios)), layout="constrained")
    panels = dict(zip(scenarios, figure.subplots(len(scenarios), squeeze=False).flat))

    for (system, scenario), runs in results.items():
        ordered = latencies(runs)
        # The share that is at least this slow, on a log scale, so that the tail can be read.
        slower = [1 - rank / len(ordered) for rank in range(len(ordered))]
        panels[scenario].step(
            ordered,
            slower,
            color=f"C{names.index(system.name)}",
            linewidth=2.5 if isinstance(system, Tidelog) else 1.2,
            label=f"{system.name} (n = {len(ordered):,})",
        )

    for scenario, panel in panels.items():
        panel.set(title=f"{scenario.rate:,} events/s on the {scenario.storage} profile", xlabel="commit latency, ms")
        panel.loglog()
        panel.set_yticks([0.5, 0.1, 0.01, 0.001], ["p50", "p90", "p99", "p99.9"])
        panel.set_ylim(1, 0.0005)
        panel.tick_params(axis="y", which="minor", left=False)
        panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        panel.xaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    save_figure(figure, path)


def draw_sweep(results: dict, path: Path) -> None:
    """A panel for p50 and one for p99, and in each a curve for each system."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    rates = sorted({scenario.rate for _, scenario in results})
    for panel, percentile in zip(figure.subplots(1, 2), ("p50", "p99")):
        for system in dict.fromkeys(system for system, _ in results):
            own_results = {key[1].rate: runs for key, runs in results.items() if key[0] == system}
            panel.plot(
                list(own_results),
                [summary(runs, f"commit_ms_{percentile}") for runs in own_results.values()],
                marker="o",
                linewidth=2.5 if isinstance(system, Tidelog) else 1.2,
                label=system.name,
            )
        panel.set(title=f"Commit latency on the s3 profile, {percentile}", xlabel="events/s", ylabel="ms")
        panel.set_xscale("log")
        panel.set_xticks(rates, [f"{rate // 1000}k" for rate in rates])
        panel.minorticks_off()
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.3)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
