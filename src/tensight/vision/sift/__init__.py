"""SIFT, after Lowe, "Distinctive Image Features from Scale-Invariant Keypoints" (2004).

`tiles` lays the scale space out in memory, `scale_space` fills it, `detect` finds and refines its extrema,
`orient` and `describe` give them directions and descriptors, and `pipeline` runs these in turn.
"""
