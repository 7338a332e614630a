"""The systems under comparison: how each is installed, and how it is told a scenario."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WORK = ROOT / "target" / "compare"


@dataclass(frozen=True)
class Scenario:
    name: str
    seconds: int
    workload: str = "value"
    keys: int = 1_000_000
    rate: int = 50_000  # 0 is flat out
    storage: str = "s3"
    interval_ms: int = 200
    materialize_s: int = 10
    memory_mib: int = 512
    warmup_s: int = 5
    max_restore_s: int = 0  # tidelog aims at this in place of materialize_s, unless it is 0
    recovery_s: int = 0  # how long events go on after the restore

    def flags(self):
        """What `tidelog bench` and the SlateDB peer have in common."""
        return [
            f"--keys={self.keys}",
            f"--rate={self.rate}",
            f"--storage={self.storage}",
            f"--interval={self.interval_ms}ms",
            f"--memory={self.memory_mib}MiB",
            f"--warmup={self.warmup_s}s",
            f"--duration={self.seconds}s",
        ]


def cargo_build(project, target):
    command = ["cargo", "build", "--release", "--locked", "--target-dir", target]
    subprocess.run(command, cwd=project, check=True)


@dataclass(frozen=True)
class Tidelog:
    name: str = "tidelog"
    flags: tuple = ()
    keys_loaded_per_s = 500_000  # here and below, a guess for the estimate of the time

    @staticmethod
    def install():
        cargo_build(ROOT, ROOT / "target")

    def command(self, scenario):
        schedule = f"--materialize-interval={scenario.materialize_s}s"
        return [
            ROOT / "target/release/tidelog",
            "bench",
            "--json",
            f"--workload={scenario.workload}",
            f"--max-restore={scenario.max_restore_s}s" if scenario.max_restore_s else schedule,
            *([f"--recovery-duration={scenario.recovery_s}s"] if scenario.recovery_s else []),
            *scenario.flags(),
            *self.flags,
        ]


@dataclass(frozen=True)
class Flink:
    name: str
    backend: str
    changelog: str = "tuned"
    materializes: bool = True
    collector: str = "G1"
    heap: str = "8g"
    restores: bool = False
    interval_ms: int = 0  # in place of the scenario's, unless it is 0
    keys_loaded_per_s = 100_000

    @staticmethod
    def install():
        subprocess.run([HERE / "flink/run", "--install"], check=True)

    def command(self, scenario):
        return [
            "env",
            f"GC={self.collector}",
            f"HEAP={self.heap}",
            HERE / "flink/run",
            f"backend={self.backend}",
            f"changelog={self.changelog}",
            f"restore={str(self.restores).lower()}",
            f"materialize_s={scenario.materialize_s if self.materializes else 0}",
            f"interval_ms={self.interval_ms or scenario.interval_ms}",
            *(
                f"{option}={getattr(scenario, option)}"
                for option in "workload keys rate storage memory_mib warmup_s seconds recovery_s".split()
            ),
        ]


@dataclass(frozen=True)
class SlateDb:
    name: str
    flags: tuple = ()
    keys_loaded_per_s = 200_000

    @staticmethod
    def install():
        cargo_build(HERE / "slatedb", WORK / "slatedb")

    def command(self, scenario):
        return [WORK / "slatedb/release/slatedb-peer", *scenario.flags(), *self.flags]
