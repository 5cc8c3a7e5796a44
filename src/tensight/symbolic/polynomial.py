"""Integer polynomials. As a normal form they show, without a guard, that `(n - 1) * m + m` is `n * m`."""

import math
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]
"""The numbers of the variables that are multiplied, in order. The constant term has none."""
Polynomial: TypeAlias = dict[Monomial, int]
"""Coefficients, none of them zero."""
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
"""A polynomial's items in order, as a key."""


def constant(number: int) -> Polynomial:
    return {(): number} if number else {}


def is_constant(p: Polynomial) -> bool:
    return len(p) <= (() in p)


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """a + factor * b."""
    total = dict(a)
    for monomial, coefficient in b.items():
        if both := total.pop(monomial, 0) + factor * coefficient:
            total[monomial] = both
    return total


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for own, factor in a.items():
        product = add(
            product, {tuple(sorted(own + other)) if own else other: n for other, n in b.items()}, factor
        )
    return product


def primitive(p: Polynomial) -> tuple[Terms, int, int]:
    """(terms, scale, offset) such that p is `scale * terms + offset`. All such multiples of p have the same terms."""
    terms = sorted(item for item in p.items() if item[0])
    scale = math.gcd(*[coefficient for _, coefficient in terms]) * (1 if terms[0][1] > 0 else -1)
    return tuple([(monomial, coefficient // scale) for monomial, coefficient in terms]), scale, p.get((), 0)


def _order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def exact_quotient(p: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """By long division. None if that leaves a remainder."""
    lead, quotient = max(divisor, key=_order), constant(0)
    while p:
        rest = list(top := max(p, key=_order))
        for variable in lead:
            if variable not in rest:
                return None
            rest.remove(variable)
        if p[top] % divisor[lead]:
            return None
        term = {tuple(rest): p[top] // divisor[lead]}
        quotient, p = add(quotient, term), add(p, multiply(term, divisor), -1)
    return quotient
