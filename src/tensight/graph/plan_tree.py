"""Symbolic plans for the same work at different sizes, arranged so that a call soon finds the one that serves it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight.symbolic import Miss

SymbolicPlan = Callable[..., Any]
"""It returns a `Miss`, before doing anything, if the call's sizes fail one of its guards."""

_BRANCHES_PER_PLAN = 2


class _Branch(NamedTuple):
    """A plan, and for each way in which its guards can fail, the branch to try next."""

    plan: SymbolicPlan
    others: dict[Miss, "_Branch"]


class PlanTree:
    """A decision tree. It takes no lock: a race at worst traces a plan twice."""

    def __init__(self, most_plans: int) -> None:
        """Once it has `most_plans`, it starts afresh."""
        self._most_plans = most_plans
        self.forget()

    def forget(self) -> None:
        self._root = _Branch(lambda *_: Miss(), {})
        self.first: _Branch | None = None
        """Where a call starts. Callers walk the tree themselves, which saves them a call."""
        self._plans: list[SymbolicPlan] = []
        self._branches = 0

    def extended(
        self, call: tuple[Any, ...], trace: Callable[[], SymbolicPlan | None]
    ) -> tuple[SymbolicPlan | None, Any]:
        """Run a call, adding a branch if the tree does not serve it. Returns the plan and the result.

        A plan that is elsewhere in the tree may serve it. Otherwise `trace` makes one, or gives None to decline.
        """
        if len(self._plans) >= self._most_plans or self._branches >= _BRANCHES_PER_PLAN * self._most_plans:
            self.forget()
        leaf, way, tried = self._root, Miss(), set[SymbolicPlan]()
        while (branch := leaf.others.get(way)) is not None:
            tried.add(branch.plan)
            if type(result := branch.plan(*call)) is not Miss:
                return branch.plan, result
            leaf, way = branch, result
        for plan in [plan for plan in self._plans if plan not in tried]:
            if type(result := plan(*call)) is not Miss:
                break
        else:
            if (traced := trace()) is None:
                return None, None
            self._plans.append(plan := traced)
            if type(result := plan(*call)) is Miss:
                raise AssertionError(f"a symbolic plan refused the call that it was made for: {result}")
        leaf.others[way], self._branches = _Branch(plan, {}), self._branches + 1
        self.first = self._root.others.get(Miss())
        return plan, result
