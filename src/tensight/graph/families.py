"""The symbolic plans of calls that differ only in their sizes."""

from collections.abc import Callable
from typing import Any

from tensight.graph.calls import STALE, CachedCall
from tensight.graph.plan_tree import PlanTree
from tensight.graph.symbolic_calls import Place, numbers_in
from tensight.symbolic import Miss

EXACT_PLANS_FIRST = 2
"""A family's first sizes are planned exactly, which is quicker, in case it has no more."""
# A size that recurs gets an exact plan, which is a little faster and can become a CUDA graph. Counting takes time, so
# only one call in a few is counted.
_SAMPLING, _REPEATS = 7, 3
_MOST_COUNTED = 128  # sizes, after which the counts start again
# Tracing costs a few exact plans, so it stops while a family's traces serve too few calls each, as when its planner
# pins a size.
_FREE_TRACES, _CALLS_PER_TRACE = 24, 3


class Family(PlanTree):
    def __init__(self, is_dynamic: bool, most_plans: int) -> None:
        """If it `is_dynamic`, every size is symbolic from the first call. Otherwise only those that changed are."""
        super().__init__(most_plans)
        self._is_dynamic, self._varying = is_dynamic, set[Place]()
        self._last: dict[Place, int] = {}
        self._counts: dict[int, int] = {}
        self._calls = self._misses = self._traces = 0
        self.stale: CachedCall | None = None
        """The plan that last answered `STALE`."""

    def run(self, handles: list[Any], args: tuple[Any, ...], options: dict[str, Any], key: Any) -> Any:
        """The call's result, or `STALE` if no plan serves it or it deserves an exact one."""
        self._calls = calls = self._calls + 1
        if not calls % _SAMPLING and self._recurs(key):
            return STALE
        branch = self.first
        while branch is not None:
            call, others = branch
            if type(result := call(handles, args, options, key)) is not Miss:
                return self._outdated(call) if result is STALE else result
            branch = others.get(result)
        return STALE

    def _recurs(self, key: Any) -> bool:
        if len(counts := self._counts) >= _MOST_COUNTED:
            counts.clear()
        count = counts[hash(key)] = counts.get(hash(key), 0) + 1
        return count >= _REPEATS

    def _outdated(self, call: CachedCall | None) -> Any:
        self.stale = call
        self.forget()
        return STALE

    def wants_trace(self, key: Any) -> bool:
        """Note a call that no plan served. Returns whether it should get a symbolic plan, rather than an exact one."""
        numbers = dict(numbers_in(key))
        self._varying |= {place for place, number in self._last.items() if numbers.get(place) != number}
        self._last = numbers
        if self._counts.get(hash(key), 0) >= _REPEATS:
            self._counts.pop(hash(key), None)
            return False
        self._misses += 1
        is_due = self._is_dynamic or (self._misses > EXACT_PLANS_FIRST and bool(self._varying))
        return is_due and self._traces < _FREE_TRACES + (self._calls - self._misses) // _CALLS_PER_TRACE

    def is_varying(self, place: Place) -> bool:
        return self._is_dynamic or place in self._varying

    def served(self, call: tuple[Any, ...], trace: Callable[[], CachedCall]) -> Any:
        """The result of a call that `run` did not serve. If no plan does, `trace` makes one."""

        def counted() -> CachedCall:
            plan = trace()
            self._traces += 1
            return plan

        plan, result = self.extended(call, counted)
        return self._outdated(plan) if result is STALE else result
