"""From a network's score map and descriptor map to keypoints and descriptors. The networks are in `models`.

`pipeline` runs the stages: the network, `suppress`, `select`, then `sample`. `published` plugs SuperPoint, ALIKE and
ALIKED into it, and `dense` a user's own function. `matcher` gives features to LightGlue.
"""
