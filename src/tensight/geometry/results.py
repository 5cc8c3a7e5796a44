"""Named tuples that have gained attributes since programs began to unpack them."""

from typing import Any, Self


class WithAttributes:
    """Put before a named tuple among a class's bases, it lets instances carry attributes that are not items.

    The class gives each a default, which is what an older pickle gets.
    """

    def _with(self, **attributes: Any) -> Self:
        vars(self).update(attributes)
        return self

    def _replace(self, **changes: Any) -> Self:
        attributes = {name: changes.pop(name) for name in type(self).__annotations__ if name in changes}
        replaced: Self = super()._replace(**changes)  # type: ignore[misc]
        return replaced._with(**vars(self) | attributes)

    __replace__ = _replace
