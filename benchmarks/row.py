"""What a benchmark row is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Unit = Literal["seconds", "bytes", "count", "fraction"]


class Device(Protocol):
    """The part of a tensight device that the benchmarks use."""

    kind: str
    description: str
    software: bool

    def synchronize(self) -> None: ...


class WrongResultError(Exception):
    """A result disagrees with the reference."""


class CannotRunError(Exception):
    """A row needs something that this machine lacks."""


@dataclass(frozen=True)
class Contestant:
    """One library's way to do a row's work.

    A peer's `call` returns only when its work is done; the runner itself waits for our device.
    `check` gets the call's result, and raises WrongResultError or returns a remark to print, if any.
    """

    call: Callable[[], Any]
    check: Callable[[Any], str | None] = lambda result: None


@dataclass(frozen=True)
class Contest:
    """Our call and its peers on one set of inputs. Peers are built late, so that one can fail alone."""

    ours: Contestant
    peers: Mapping[str, Callable[[], Contestant]] = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    """The least that a row must do, and the dtype whose matmul rate bounds its arithmetic."""

    operations: float
    bytes: float
    dtype: str = "float32"


@dataclass(frozen=True)
class Target:
    """Ratios to the best peer or, if `absolute`, figures in the row's unit."""

    must: float
    goal: float
    absolute: bool = False


@dataclass(frozen=True)
class Row:
    """One line of a table. `build` makes the inputs, so a row that is filtered out costs nothing.

    A row in seconds is timed, unless it `times_itself`. Then, as in any other unit, a call returns its own figure.
    """

    name: str
    build: Callable[[], Contest]
    work: Work | None = None
    target: Target | None = None
    unit: Unit = "seconds"
    times_itself: bool = False

    @property
    def is_timed(self) -> bool:
        return self.unit == "seconds" and not self.times_itself


def require(condition: object, problem: str) -> None:
    """Fail a check. Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise WrongResultError(problem)
