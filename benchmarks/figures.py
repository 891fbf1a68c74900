"""Running contenders in turn, and printing what they measured."""

import json
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

# What, the measured figure, ">=" or "<=", and the bound.
Target = tuple[str, float, str, float]


class Figures:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._samples: dict[str, list[float]] = {}

    def race(
        self, contenders: Mapping[str, Callable[[], float]], rounds: int | None = None
    ) -> None:
        """In turn, so that a machine whose speed drifts is as kind to each."""
        for _ in range(rounds or self._rounds):
            for name, measure in contenders.items():
                self.add(name, measure())

    def add(self, name: str, value: float) -> None:
        self._samples.setdefault(name, []).append(value)
        print(f"  {name}: {value:.5g}", file=sys.stderr, flush=True)

    def median(self, name: str) -> float:
        return statistics.median(self._samples[name])

    def ratio(self, above: str, below: str) -> float:
        return self.median(above) / self.median(below)

    def paired_ratio(self, above: str, below: str) -> float:
        """The median over the rounds, for contenders whose turns follow within seconds."""
        pairs = zip(self._samples[above], self._samples[below], strict=True)
        return statistics.median(a / b for a, b in pairs)

    def report(self, targets: list[Target], path: Path | None) -> None:
        for name, samples in self._samples.items():
            spread = f"{min(samples):.5g} to {max(samples):.5g}, {len(samples)} runs"
            print(f"{name:58} {self.median(name):10.5g}  ({spread})")
        print()
        for what, value, sign, bound in targets:
            holds = value >= bound if sign == ">=" else value <= bound
            print(f"{what:58} {value:10.3g}  {sign} {bound:<6.3g} {'met' if holds else 'MISSED'}")
        if path:
            path.write_text(json.dumps({"samples": self._samples, "targets": targets}, indent=1))
