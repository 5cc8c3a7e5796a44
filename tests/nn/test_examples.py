"""The examples of convolutional networks run, and ResNet-18 agrees with float64."""

import numpy as np
import pytest
from PIL import Image

import tensight as ts
from examples import custom_cnn, resnet
from support import reference
from support.hub import published

RESNET = "timm/resnet18.a1_in1k"


def test_the_custom_cnn_tells_stripes_apart(device, capsys):
    custom_cnn.main(device)
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == ["vertical", "horizontal"]


def resnet_in_float64(images):
    w, relu = ts.nn.load_weights(RESNET), reference.ACTIVATIONS["relu"]

    def normed(x, conv, norm, stride, padding):
        statistics = [w[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return reference.batch_norm(
            reference.conv2d(x, w[f"{conv}.weight"], None, stride, padding), *statistics
        )

    x = reference.max_pool(relu(normed(images, "conv1", "bn1", 2, 3)), (3, 3), 2, 1)
    for stage, number in np.ndindex(4, 2):
        name, stride = f"layer{stage + 1}.{number}", 2 if stage and not number else 1
        y = relu(normed(x, f"{name}.conv1", f"{name}.bn1", stride, 1))
        if stride == 2:
            x = normed(x, f"{name}.downsample.0", f"{name}.downsample.1", 2, 0)
        x = relu(x + normed(y, f"{name}.conv2", f"{name}.bn2", 1, 1))
    return reference.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


@pytest.mark.exhaustive
def test_resnet_18_agrees_with_float64_on_a_photo(device, shared_data):
    with Image.open(shared_data / "homography/graf/img1.png") as photo:
        images = resnet.prepared(photo)
    found, expected = (
        resnet.resnet18(published(RESNET))(ts.asarray(images, device=device)),
        resnet_in_float64(images),
    )
    assert np.linalg.norm(np.asarray(found) - expected) < 1e-5 * np.linalg.norm(expected)
