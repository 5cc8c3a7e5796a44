"""Applying a traced function to each element of arrays of any layout. Copies, fills and gathers use it too.

`schedule.map_into` merges and orders the axes, and chooses the block of elements that a thread takes. `traversal` says
which blocks go to which thread, and `kernel` loads a block, applies the function and stores the results.

The kernel knows two axes by name. Neighbouring threads lie along x. A block may also extend along a second axis, v,
which is short, like an image's channels, or is the other axis of a transpose. Within a block, u is the offset along x.
"""
