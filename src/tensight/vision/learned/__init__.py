"""From a network's score map and descriptor map to keypoints and descriptors. The networks are in `models`.

`pipeline` runs the stages: the network, `suppress`, `select`, then `sample`. `published` plugs SuperPoint and ALIKE
into it, and `dense` a user's own function.
"""
