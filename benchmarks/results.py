"""What a row measured, and the JSON files that keep it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.limits import Limits
from benchmarks.row import Target, Unit, Work


@dataclass(frozen=True)
class Score:
    """One contestant's figure. Without one, the remark says why."""

    name: str
    value: float | None
    remark: str = ""


@dataclass(frozen=True)
class Result:
    """Each result names its own hardware and versions, because a file can merge several runs."""

    op: str
    row: str
    unit: Unit
    ours: Score
    peers: list[Score]
    target: Target | None
    work: Work | None
    limits: Limits | None
    hardware: str
    versions: dict[str, str]

    @property
    def best_peer(self) -> Score | None:
        scored = (peer for peer in self.peers if peer.value)
        return min(scored, key=lambda peer: self._advantage(1, peer.value), default=None)

    @property
    def ratio(self) -> float | None:
        """How many times better we are than the best peer."""
        peer = self.best_peer
        return self._advantage(self.ours.value, peer.value) if self.ours.value and peer else None

    @property
    def share_of_limit(self) -> float | None:
        if self.limits and self.work and self.ours.value:
            return self.limits.least_seconds(self.work) / self.ours.value
        return None

    def reaches(self, level: float) -> bool | None:
        """Whether we reach the target's `must` or `goal`; None if the figures to tell are missing."""
        if self.target and self.target.absolute and self.ours.value:
            return self._advantage(self.ours.value, level) >= 1
        return None if self.ratio is None else self.ratio >= level

    def _advantage(self, ours: float, other: float) -> float:
        return other / ours if self.unit in ("seconds", "bytes") else ours / other


def load(path: Path) -> list[Result]:
    return [_from_json(fields) for fields in json.loads(path.read_text())]


def save(result: Result, path: Path) -> None:
    """Add a result to a device's file, in place of any earlier one for the same row."""
    earlier = load(path) if path.exists() else []
    merged = {(each.op, each.row): asdict(each) for each in [*earlier, result]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(list(merged.values()), indent=1) + "\n")


def _from_json(fields: dict[str, Any]) -> Result:
    for key, record in (("ours", Score), ("target", Target), ("work", Work), ("limits", Limits)):
        fields[key] = fields[key] and record(**fields[key])
    fields["peers"] = [Score(**peer) for peer in fields["peers"]]
    return Result(**fields)
