"""Telling a dry run of a primitive from a real one."""

from tensight.array.recording import Recording, recording


def wants_only_shapes() -> bool:
    """Whether a primitive is being run only for its results' layouts, as it is when it joins a graph.

    It can then skip its choice of kernels. On symbolic sizes that choice is slow, and leaves guards on the whole graph
    that only the plan of its own part needs.
    """
    context = recording.get()
    return type(context) is Recording and context.is_dry
