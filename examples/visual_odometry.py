"""A monocular visual odometry: the path of a camera, from its frames in order.

    python examples/visual_odometry.py FOLDER FX FY CX CY

The first two frames give a relative pose and the first landmarks. Each later frame is placed among the landmarks, and
then adds its own. The first camera is the origin, and the first step has length 1. Frames are matched by SIFT, so they
may be far apart; for a video, `ts.vision.track` is quicker.
"""

import sys
from pathlib import Path

import numpy as np

import tensight as ts

WINDOW = 5  # the frames from which a landmark is triangulated
SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm", ".heic", ".avif"}


def odometry(frames, camera, device="auto"):
    """Yields each frame's rotation and translation, from the world to the camera."""
    poses, previous, pixels, landmarks = [], None, None, None
    for frame in frames:
        features = ts.vision.extract(frame, device=device)
        points = np.asarray(features.keypoints)
        # Where each keypoint was in the last few frames, or NaN.
        history = np.full((min(len(poses) + 1, WINDOW), len(points), 2), np.nan, np.float32)
        history[-1] = points
        if previous is None:
            poses.append((np.eye(3), np.zeros(3)))
        else:
            matches = ts.match(previous.descriptors, features.descriptors, ratio=0.8, mutual=True)
            old, new = np.asarray(matches.indices).T
            pose = motion = ts.vision.find_relative_pose(pixels[-1, old], points[new], camera, camera)
            if landmarks is not None:
                pose = ts.vision.find_absolute_pose(points[new], landmarks[old], camera, threshold=2)
            if pose.rotation is None or (landmarks is None and motion.rotation_only):
                raise SystemExit(f"lost at frame {len(poses)}: it has too few matches, or did not move")
            poses.append((pose.rotation, pose.translation))
            old, new = old[motion.inliers], new[motion.inliers]
            history[:-1, new] = pixels[1 - len(history) :, old]
            rotations, translations = zip(*poses[-len(history) :], strict=True)
            found = ts.vision.triangulate(history, rotations, translations, camera)
            is_good = found.in_front & (found.errors < 1) & (found.angles > 1)
            landmarks = np.where(is_good[:, None], found.points, np.nan)
        previous, pixels = features, history
        yield poses[-1]


if __name__ == "__main__":
    if len(sys.argv) != 6:
        raise SystemExit(__doc__)
    fx, fy, cx, cy = map(float, sys.argv[2:])
    try:
        paths = sorted(path for path in Path(sys.argv[1]).glob("[!.]*") if path.suffix.lower() in SUFFIXES)
        if not paths:
            raise SystemExit(f"no images in {sys.argv[1]}")
        poses = odometry(paths, [[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        for path, (rotation, translation) in zip(paths, poses, strict=True):
            print(path.name, *(f"{x:9.4f}" for x in -rotation.T @ translation))
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
