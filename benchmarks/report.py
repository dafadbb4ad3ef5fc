"""Figures and targets, as Markdown."""

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.usage import stolen_seconds


def digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    """The median, with the least and the most."""
    median = digits(statistics.median(values))
    return median if len(values) == 1 else f"{median} ({digits(min(values))} to {digits(max(values))})"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


@dataclass
class Report:
    sections: list[str] = field(default_factory=list)
    targets: list[tuple[str, str, str, str]] = field(default_factory=list)
    rates: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # for the chart: by workload and loader
    _since: tuple[float, float] = field(default_factory=lambda: (time.monotonic(), stolen_seconds()))

    def add(self, title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
        self.sections.append(f"## {title}\n\n{table(header, lines)}\n")
        print(self.sections[-1], flush=True)

    def at_least(self, what: str, values: Sequence[float], target: float) -> None:
        self._note(what, values, f"at least {target:g}", statistics.median(values) >= target)

    def at_most(self, what: str, values: Sequence[float], target: float) -> None:
        self._note(what, values, f"at most {target:g}", statistics.median(values) <= target)

    def finish(self) -> str:
        met = sum(target[3] == "met" for target in self.targets)
        self.add(f"Targets: {met} of {len(self.targets)} met", ["What", "Measured", "Target", ""], self.targets)
        share = (stolen_seconds() - self._since[1]) / (time.monotonic() - self._since[0]) / (os.cpu_count() or 1)
        self.sections.append(f"The host held back {share:.1%} of the cores' time, which slows threads most.\n")
        print(self.sections[-1], flush=True)
        return "\n".join(self.sections)

    def _note(self, what: str, values: Sequence[float], target: str, is_met: bool) -> None:
        self.targets.append((what, spread(values), target, "met" if is_met else "MISSED"))
