"""What a user would send to a worker can be pickled and deep-copied, before and after its first call."""

import copy
import pickle

import numpy as np
from numpy.testing import assert_array_equal

import tensight as ts
from support.vit import save
from tensight import nn


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def copies(thing):
    return [pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing)]


def assert_copies_agree(thing, call):
    before, expected = copies(thing), call(thing)
    for other in before + copies(thing):
        assert_array_equal(call(other), expected)


def test_a_vit_and_its_weights(tmp_path, device):
    save(tmp_path, "vit", classifier=True)
    model = nn.ViT.from_pretrained(tmp_path, device=device)
    assert_copies_agree(model, lambda each: each.forward(noise(3, 16, 16)).logits)
    assert all(each.device == model.device for each in copies(model))
    assert_copies_agree(nn.load_weights(tmp_path), lambda each: each["classifier.weight"])


def test_a_network_of_every_layer(device):
    layers = [nn.Conv2d(noise(4, 3, 3, 3)), nn.BatchNorm2d(noise(4), noise(4)), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.AvgPool2d(2), nn.GlobalAvgPool(), nn.Flatten(), nn.Dense(noise(5, 4) / 50), nn.GELU()]
    layers += [nn.SiLU(), nn.Tanh(), nn.Sigmoid(), ts.negative, nn.Softmax()]
    x = ts.asarray(noise(16, 3, 10, 10), device=device)
    assert_copies_agree(nn.Sequential(layers), lambda each: each(x))


def maps(image):
    return image[0], image


def test_an_extractor_and_its_features(device):
    def extract(extractor):
        return ts.vision.extract(noise(32, 32, 3), extractor, device=device)

    extractor = ts.vision.DenseExtractor(maps, radius=2)
    assert_copies_agree(extractor, lambda each: extract(each).descriptors)
    assert_copies_agree(extract(extractor), lambda each: each.keypoints)
