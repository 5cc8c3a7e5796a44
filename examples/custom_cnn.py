"""A CNN from a list of layers. Its weights are written out here: it says which way an image's stripes run."""

import numpy as np

import tensight as ts
from tensight import nn

CLASSES = ["vertical", "horizontal"]


def stripe_classifier() -> nn.Sequential:
    across = np.float32([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    edges = np.stack([across, -across, across.T, -across.T])[:, None]  # (outputs, channels, height, width)
    votes = np.float32([[1, 1, 0, 0], [0, 0, 1, 1]])
    layers = [nn.Conv2d(edges), nn.ReLU(), nn.MaxPool2d(2), nn.GlobalAvgPool(), nn.Dense(votes), nn.Softmax()]
    return nn.Sequential(layers)


def main(device: str = "auto") -> None:
    stripes = np.tile(np.sin(np.arange(64, dtype=np.float32)), (64, 1))
    batch = ts.asarray(np.stack([stripes, stripes.T])[:, None], device=device)
    for number, chances in enumerate(np.asarray(stripe_classifier()(batch))):
        print(f"Image {number}: {CLASSES[chances.argmax()]} ({chances.max():.0%})")


if __name__ == "__main__":
    main()
