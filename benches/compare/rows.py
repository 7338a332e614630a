"""The rows of the table: which runs each needs, and what it makes of them."""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Callable

from systems import Flink, Scenario, SlateDb, Tidelog

CHECKPOINTS_FOR_P99 = 1500
SWEEP_RATES = (10_000, 50_000, 100_000, 200_000, 400_000, 800_000)
HEADER = ["Scenario", "Figure", "tidelog", "Peer", "Peer's best configuration", "Ratio", "Target", "Holds"]
HELD = "held at a barrier p99, % of commit p50"
FIGURES = {
    "commit_ms_p50": "commit p50, ms",
    "commit_ms_p99": "commit p99, ms",
    "events_per_s": "events/s",
    "restore_ms": "restore, ms",
    "first_commit_ms": "first commit after a restart, ms",
    "recovery_events": "events in the first 30 s of a restart",
    "bytes_put_per_event": "bytes per event",
    "peak_rss_mib": "peak RSS, MiB",
}

TIDELOG = Tidelog()
ON_FILE = Tidelog("tidelog on file", ("--store=file",))
NO_PREFETCH = Tidelog("tidelog without prefetch", ("--no-prefetch",))

HASHMAP = Flink("Flink hashmap", "hashmap")
ROCKSDB = Flink("Flink RocksDB", "rocksdb")
PARALLEL_GC = Flink("Flink hashmap, parallel GC", "hashmap", collector="Parallel")
NEVER_MATERIALIZING = tuple(
    replace(flink, name=f"{flink.name}, never materializing", materializes=False) for flink in (HASHMAP, ROCKSDB)
)
RESTORING_ROCKSDB = (
    replace(ROCKSDB, restores=True),
    Flink("Flink RocksDB, as shipped, small heap", "rocksdb", changelog="default", heap="512m", restores=True),
)
# Without its changelog, RocksDB restores sooner, but stalls with a checkpoint every second.
RECOVERING_ROCKSDB = (
    replace(ROCKSDB, restores=True),
    Flink("Flink RocksDB alone, a checkpoint every 20 s", "rocksdb", "off", restores=True, interval_ms=20_000),
)
SLATEDB = (
    SlateDb("SlateDB"),
    SlateDb("SlateDB, LZ4", ("--lz4",)),
    SlateDb("SlateDB, timed flushes", ("--flush-interval=100ms",)),
)


def latencies(runs):
    return sorted(sample for run in runs for sample in run["commit_ms_samples"])


def percentile(ordered, p):
    return ordered[math.ceil(p / 100 * len(ordered)) - 1]


def summary(runs, figure):
    """The median over the pairs, except that a commit p99 is over all their checkpoints together."""
    if figure == "commit_ms_p99":
        return percentile(latencies(runs), 99)
    if figure == "commit_ms_p50":
        return median(percentile(latencies([run]), 50) for run in runs)
    return median(run[figure] for run in runs)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def caveats(results, system, scenario, needs_p99=False):
    """What a reader must know before trusting a figure, as a suffix for its cell."""
    runs, notes = results[system, scenario], []
    if needs_p99 and len(latencies(runs)) < CHECKPOINTS_FOR_P99:
        notes.append(f"only {len(latencies(runs))} checkpoints")
    if (rate := summary(runs, "events_per_s")) < 0.95 * scenario.rate:
        notes.append(f"only {number(rate)} events/s")
    return f" ({', '.join(notes)})" if notes else ""


@dataclass(frozen=True)
class Ratio:
    """One of tidelog's figures against the best of a peer's configurations."""

    scenario: Scenario
    figure: str
    peers: tuple
    target: float | None = None
    ours: Tidelog = TIDELOG

    def needs(self):
        return [(system, self.scenario) for system in (self.ours, *self.peers)]

    def cells(self, results):
        names = [self.scenario.name + self.ours.name.removeprefix("tidelog"), FIGURES[self.figure]]
        target = f"{self.target:g}x" if self.target else ""
        values = {key[0]: summary(results[key], self.figure) for key in self.needs() if results[key]}
        peers = [peer for peer in self.peers if peer in values]
        if self.ours not in values or not peers:
            return [*names, "", "", "", "", target, "a run failed"]

        more_is_better = self.figure in ("events_per_s", "recovery_events")
        best = (max if more_is_better else min)(peers, key=values.get)
        ours, theirs = values[self.ours], values[best]
        ratio = ours / theirs if more_is_better else theirs / ours
        figures = [
            number(values[system]) + caveats(results, system, self.scenario, self.figure.endswith("p99"))
            for system in (self.ours, best)
        ]
        holds = "" if not self.target else "yes" if ratio >= self.target else "**no**"
        return [*names, *figures, best.name, f"{ratio:.2f}x", target, holds]


@dataclass(frozen=True)
class Limit:
    """A bound on tidelog alone. `measure` takes one list of runs for each scenario."""

    scenarios: tuple
    figure: str
    measure: Callable
    at_most: float
    needs_p99: bool = False
    name: str = ""  # in place of the scenarios' names

    def needs(self):
        return [(TIDELOG, scenario) for scenario in self.scenarios]

    def cells(self, results):
        names = [self.name or ", ".join(scenario.name for scenario in self.scenarios), self.figure]
        runs, target = [results[key] for key in self.needs()], f"≤ {self.at_most:g}"
        if not all(runs):
            return [*names, "", "", "", "", target, "a run failed"]
        value = self.measure(*runs)
        notes = "".join(caveats(results, *key, self.needs_p99) for key in self.needs())
        return [*names, number(value) + notes, "", "", "", target, "yes" if value <= self.at_most else "**no**"]


def plain_puts(runs):
    return median(run["puts_per_s"] - run["hedges_per_s"] for run in runs)


def hedge_percent(runs):
    return 100 * summary(runs, "hedges_per_s") / plain_puts(runs)


def held_percent(runs):
    return 100 * summary(runs, "held_ms_p99") / summary(runs, "commit_ms_p50")


def spread_percent(*runs_by_size):
    medians = [summary(runs, "commit_ms_p50") for runs in runs_by_size]
    return 100 * (max(medians) / min(medians) - 1)


def get_highest_to_lowest_p50(*runs_by_scenario: list[dict]) -> float:
    return 1 + spread_percent(*runs_by_scenario) / 100


def get_request_budget_percent(*runs_by_scenario: list[dict]) -> float:
    """The highest share that a scenario uses of ten PUTs a second and one for each MiB of log."""
    return max(100 * plain_puts(runs) / (10 + summary(runs, "log_mib_per_s")) for runs in runs_by_scenario)


def create_sweep(seconds: int | None) -> list[Scenario]:
    """The scenarios of the plot of commit latency against the event rate."""
    return [Scenario(f"{rate:,} events/s", seconds or 30, rate=rate) for rate in SWEEP_RATES]


def create_sweep_rows(seconds: int | None) -> list[Ratio | Limit]:
    sweep = create_sweep(seconds)
    by_rate = {scenario.rate: scenario for scenario in sweep}
    other_intervals = [
        replace(by_rate[rate], name=f"{by_rate[rate].name} every {interval_ms} ms", interval_ms=interval_ms)
        for rate, interval_ms in [(10_000, 100), (200_000, 100), (800_000, 100), (200_000, 1000), (800_000, 1000)]
    ]
    on_s3 = (*sweep, *other_intervals)
    on_express = tuple(
        replace(by_rate[rate], name=f"{by_rate[rate].name} on express", storage="express") for rate in (50_000, 400_000)
    )
    flink = NEVER_MATERIALIZING[:1]
    return [
        *(Ratio(scenario, "commit_ms_p50", flink, 3 if scenario.rate == 400_000 else None) for scenario in sweep),
        *(Ratio(scenario, "commit_ms_p99", flink, 3) for scenario in sweep),
        Limit(on_s3, "highest commit p50 / lowest", get_highest_to_lowest_p50, 1.4, name="all on s3"),
        Limit(on_express, "highest commit p50 / lowest", get_highest_to_lowest_p50, 2),
        Limit(on_s3 + on_express, "PUTs without hedges, % of their budget", get_request_budget_percent, 100, name="all"),
    ]


def groups(pairs=3, seconds=None):
    """All rows, under the names that `--rows` takes. `seconds` overrides every timed part."""
    defaults = Scenario("defaults", seconds or 30)
    # A little more than the interval suggests, because a slow checkpoint displaces the next one.
    long_enough = max(30, math.ceil(1.04 * CHECKPOINTS_FOR_P99 * 0.2 / pairs))
    long = Scenario("defaults, long", seconds or long_enough)
    sizes = (
        replace(defaults, name="100k keys", keys=100_000),
        defaults,
        replace(defaults, name="10M keys", keys=10_000_000),
    )

    def flat_out(workload):
        return Scenario(f"{workload}, flat out", seconds or 30, workload, rate=0, interval_ms=1000, memory_mib=2048)

    large = Scenario("20M keys in 256 MiB", seconds or 300, keys=20_000_000, rate=0, interval_ms=1000, memory_mib=256)
    large = replace(large, materialize_s=30, max_restore_s=2, recovery_s=30)
    restart = Scenario("restart with 20M keys", seconds or 30, keys=20_000_000, rate=20_000, memory_mib=256)
    restart = replace(restart, max_restore_s=1, recovery_s=2)

    def latency(storage):
        scenario = replace(long, name=storage, storage=storage)
        return [Ratio(scenario, figure, NEVER_MATERIALIZING[:1], 2) for figure in ("commit_ms_p50", "commit_ms_p99")]

    def throughput(scenario, target):
        return [
            Ratio(scenario, "events_per_s", (PARALLEL_GC,), target),
            Ratio(scenario, "events_per_s", (PARALLEL_GC,), 3, NO_PREFETCH),
            Ratio(scenario, "commit_ms_p50", (PARALLEL_GC,), 1),
        ]

    return {
        "latency": [
            Ratio(long, "commit_ms_p50", NEVER_MATERIALIZING, 2.2),
            Ratio(long, "commit_ms_p99", NEVER_MATERIALIZING, 2.2),
            Limit((long,), "extra PUTs for hedging, %", hedge_percent, 15),
            Limit((long,), "PUTs without hedges, % of their budget", get_request_budget_percent, 100),
            Limit((long,), HELD, held_percent, 1, True),
        ],
        "sweep": create_sweep_rows(seconds),
        "express": latency("express"),
        "disk": latency("disk"),
        "value": [
            *throughput(flat_out("value"), 8),
            *throughput(replace(flat_out("value"), name="value with 5M keys, flat out", keys=5_000_000), 5),
        ],
        "count": [
            *throughput(flat_out("count"), 4),
            Ratio(flat_out("count"), "bytes_put_per_event", (PARALLEL_GC,), 5),
        ],
        "window": throughput(flat_out("window"), 4),
        "large": [
            Ratio(large, "events_per_s", RECOVERING_ROCKSDB, 6, ON_FILE),
            Ratio(large, "recovery_events", RECOVERING_ROCKSDB, 3, ON_FILE),
            Ratio(large, "events_per_s", RECOVERING_ROCKSDB, 1),
        ],
        "restart": [Ratio(restart, "first_commit_ms", RECOVERING_ROCKSDB, 2, ours) for ours in (TIDELOG, ON_FILE)],
        "cost": [
            Ratio(defaults, "commit_ms_p50", RESTORING_ROCKSDB, 2.2),
            Ratio(defaults, "restore_ms", RESTORING_ROCKSDB, 4),
            Ratio(defaults, "bytes_put_per_event", RESTORING_ROCKSDB, 1.3),
            Ratio(defaults, "peak_rss_mib", RESTORING_ROCKSDB, 2),
        ],
        "sizes": [
            *(Limit((size,), HELD, held_percent, 1, True) for size in sizes[::2]),
            Limit(sizes, "spread of commit p50, %", spread_percent, 10),
        ],
        "slatedb": [
            Ratio(defaults, "commit_ms_p50", SLATEDB),
            Ratio(defaults, "commit_ms_p99", SLATEDB),
            Ratio(flat_out("value"), "events_per_s", SLATEDB),
        ],
    }


def table(rows, results):
    lines = [HEADER, ["---"] * len(HEADER), *(row.cells(results) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
