"""Docstrings for functions whose arguments and results are those of NumPy's function of the same name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def as_in_numpy(function: Function) -> Function:
    """Add "Args" and "Returns" to a docstring that has a description and then an example."""
    package = "numpy.linalg" if "linalg" in function.__module__ else "numpy"
    name, parameters = f"`{package}.{function.__name__}`", ", ".join(inspect.signature(function).parameters)
    description, prompt, example = (inspect.getdoc(function) or "").partition(">>>")
    function.__doc__ = (
        f"{description}Args:\n    {parameters}: As for {name}.\n\n"
        f"Returns:\n    What {name} does, with arrays of the caller's library.\n\n{prompt}{example}"
    )
    return function
