"""The kernels of convolution. A file's prefix names the devices that it serves; the others are shared.

Each method has `pack(weight, dtype, groups)`, which rearranges the weights, and `run(problem, *packed)`. The one for
tensor cores has `run_layers` in place of `run`. Throughout:

- `channels` are the input's channels and `outputs` the result's, usually those of one group.
- A tap is one position of a filter.
- A panel is a slice of the outputs whose weights are packed side by side, so that they are computed together.
- Channels are interleaved if a pixel's are neighbours in memory, as with "channels_last". Otherwise they are planes.
"""
