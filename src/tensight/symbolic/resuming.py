"""Going on with a finished trace at other sizes, so that a part of its work can be planned for those."""

from dataclasses import replace
from typing import Any

from tensight.symbolic.printing import Printer
from tensight.symbolic.trace import SizeTrace
from tensight.symbolic.values import Real, Size, is_variable, pinned


class Resumer:
    """Makes `ResumedTrace`s of a trace that is over."""

    def __init__(self, trace: SizeTrace) -> None:
        self._trace, printer = trace, Printer(trace)
        printer.unpack_inputs("sizes")
        printer.line("return {}", [Real(trace, n, 0.0) for n in range(len(trace.variables))])
        self._values_at = printer.function("sizes")

    def at(self, sizes: tuple[int, ...]) -> "ResumedTrace":
        """`sizes` are values of the trace's inputs that pass its guards."""
        return ResumedTrace(self._trace, self._values_at(sizes))


class ResumedTrace(SizeTrace):
    """It has the variables of a finished trace, with other values, and takes that trace's guards for granted."""

    def __init__(self, finished: SizeTrace, values: list[Any]) -> None:
        super().__init__()
        self.variables = [
            x._replace(value=value) for x, value in zip(finished.variables, values, strict=True)
        ]
        self.assumed, self._numbers = finished.guards, dict(finished._numbers)
        self.guards = {terms: replace(x, excluded=set(x.excluded)) for terms, x in finished.guards.items()}

    def carried(self, x: Any) -> Any:
        """A symbol of the finished trace as one of this. Anything else stays as it is."""
        if not is_variable(x):
            return pinned(x)
        if type(x) is Real:
            return Real(self, x.number, self.variables[x.number].value)
        return Size(self, x.polynomial, self.evaluate(x.polynomial), x.kind)
