"""What a benchmark measured: rows, their summary, and the JSON file that holds them."""

import json
import os
import platform
import statistics
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

OURS = "opruntime"


@dataclass
class Row:
    """Costs (time or memory) by runtime. `context` is shown beside the others but takes no part in the ratio."""

    name: str
    ours: float | None = None  # None when we failed or gave a wrong result; a note says which
    peers: dict[str, float] = field(default_factory=dict)
    context: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        """The best peer's cost over ours: above 1 is a win."""
        return min(self.peers.values()) / self.ours if self.ours and self.peers else None

    @property
    def costs(self) -> dict[str, float | None]:
        return {OURS: self.ours, **self.peers, **self.context}


@dataclass
class Table:
    title: str
    unit: str
    target: str
    rows: list[Row]

    @property
    def mean(self) -> float | None:
        ratios = [row.ratio for row in self.rows if row.ratio is not None]
        return statistics.geometric_mean(ratios) if ratios else None

    def summary(self) -> str:
        ratios = {row.name: row.ratio for row in self.rows if row.ratio is not None}
        parts = []
        if len(ratios) > 1:
            worst = min(ratios, key=ratios.__getitem__)
            parts.append(f"Geometric mean {self.mean:.2f}×, worst row {ratios[worst]:.2f}× ({worst}).")
        if len(ratios) < len(self.rows):
            parts.append(f"FAILED: {len(self.rows) - len(ratios)} of {len(self.rows)} rows.")
        return " ".join([*parts, f"Target: {self.target}."])


def format_cost(cost: float | None) -> str:
    if cost is None:
        return "–"
    return f"{cost:.0f}" if cost >= 100 else f"{cost:.3g}"


def format_ratio(ratio: float | None) -> str:
    return "failed" if ratio is None else f"{ratio:.2f}×"


def save(tables: list[Table], path: Path) -> None:
    packages = {"opruntime", "onnxruntime", "openvino", "torch", "jax", "numpy", "llvmlite"}
    from llvmlite import binding

    machine = {
        "cpu": f"{platform.machine()} {binding.get_host_cpu_name()}, {os.cpu_count()} CPUs",
        "kernels": os.environ.get("OPRUNTIME_ISA", "the host's"),
        **{found.name: found.version for found in metadata.distributions() if found.name in packages},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"machine": machine, "tables": [asdict(table) for table in tables]}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> tuple[dict[str, str], list[Table]]:
    """The description of the machine, and the tables."""
    document = json.loads(path.read_text(encoding="utf-8"))
    tables = [Table(**table | {"rows": [Row(**row) for row in table["rows"]]}) for table in document["tables"]]
    return document["machine"], tables
