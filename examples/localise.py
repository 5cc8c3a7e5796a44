"""Find where a new photo was taken, in a reconstruction that `tensight collect --map` made.

python examples/localise.py out new.jpg
"""

import sys

import numpy as np

import tensight as ts


def localise(output, photo):
    """The photo's pose in the reconstruction's frame, and the camera that it was taken to have."""
    collection = ts.collection.open(output)
    model, query = collection.reconstruction(), ts.vision.extract(photo)

    # A match with a keypoint that has a 3D point ties a pixel of the new photo to that point.
    ties = {}
    for name, registered in model.photos.items():
        matches = ts.vision.match_features(query, collection.features(name))
        keypoints, others = matches.indices[matches.inliers].T
        points = registered.point_indices[others]
        ties[name] = np.stack([keypoints, points], 1)[points >= 0]
    keypoints, points = np.unique(np.concatenate(list(ties.values())), axis=0).T

    # This takes the photo to come from the same camera as the one that it matches best. Use your own if you know it.
    camera = model.photos[max(ties, key=lambda name: len(ties[name]))].camera
    return ts.vision.find_absolute_pose(
        np.asarray(query.keypoints)[keypoints], model.points[points], camera
    ), camera


if __name__ == "__main__":
    pose, _ = localise(*sys.argv[1:])
    if pose.rotation is None:
        sys.exit("The photo does not match the reconstruction.")
    print(f"{pose.inliers.sum()} points put its camera at {-pose.rotation.T @ pose.translation}")
