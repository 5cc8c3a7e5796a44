"""SIFT, after Lowe, "Distinctive Image Features from Scale-Invariant Keypoints" (2004).

`tiles` lays the scale space out in memory, and `scale_space` fills it with `blur`. `detect` finds and refines its
extrema. `orient` and `describe` give them directions and descriptors, from the gradients that `patch` samples.
`pipeline` runs these in order.
"""
