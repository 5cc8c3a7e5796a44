"""ALIKE and SuperPoint against float64 on seeded weights, and against their authors' output and transformers."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from skimage import data

import tensight as ts
from support import extractors
from support.offline import CompileForCuda
from tensight.cli import main

PHOTO = data.astronaut()[60:135, 170:276]


def extract(*args, **options):
    return ts.vision.Features(*map(np.asarray, ts.vision.extract(*args, **options)))


def assert_agree(found, keypoints, scores, descriptors):
    assert len(keypoints) > 10
    assert abs(len(found.keypoints) - len(keypoints)) <= 0.01 * len(keypoints)
    gaps = np.linalg.norm(keypoints[:, None] - found.keypoints, axis=2)
    near = gaps.min(axis=1) < 0.05
    rows = gaps.argmin(axis=1)[near]
    assert near.mean() >= 0.99
    assert (found.descriptors[rows] * descriptors[near]).sum(axis=1).min() > 0.9999
    np.testing.assert_allclose(np.linalg.norm(found.descriptors, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(found.scores[rows], scores[near], atol=1e-3)


@pytest.fixture
def models(shared_data):
    return shared_data.parent / "models"


def saved(tensors, folder):
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def superpoint(tmp_path_factory):
    return saved(extractors.superpoint_weights(), tmp_path_factory.mktemp("superpoint"))


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    return saved(extractors.alike_weights(), tmp_path_factory.mktemp("alike"))


@pytest.mark.parametrize("name", ["superpoint", "alike"])
@pytest.mark.sweep("webgpu")
def test_seeded_weights_agree_with_float64(device, name, request):
    folder = request.getfixturevalue(name)
    expected = getattr(extractors, name)(load_file(folder / "model.safetensors"), PHOTO)
    assert_agree(extract(PHOTO, name, weights=folder, device=device), *expected)


@pytest.mark.exhaustive
def test_the_reference_for_alike_reproduces_its_authors_output(shared_data, models):
    with Image.open(shared_data / "homography/graf/img1.png") as photo:
        found = extractors.alike(load_file(models / "alike-t.safetensors"), np.asarray(photo.convert("RGB")))
    assert_agree(ts.vision.Features(*found, None, None), **np.load(models / "alike-t.graf-img1.npz"))


@pytest.mark.sweep(keep=lambda device, model: (device, model) == ("cpu", "alike-t"))
@pytest.mark.parametrize("model", ["alike-t", "alike-n"])
@pytest.mark.slow_in_software
def test_alike_reproduces_its_authors_output(device, shared_data, models, model):
    photo = shared_data / "homography/graf/img1.png"
    found = extract(photo, "alike", weights=models / f"{model}.safetensors", device=device)
    assert_agree(found, **np.load(models / f"{model}.graf-img1.npz"))


def test_alike_masks_by_the_refined_position(device, alike):
    options = {"weights": alike, "device": device}
    mask = np.random.default_rng(0).random(PHOTO.shape[:2]) < 0.5
    every, masked = extract(PHOTO, "alike", **options), extract(PHOTO, "alike", mask=mask, **options)
    x, y = np.rint(every.keypoints).astype(int).T
    assert 0 < len(masked.keypoints) < len(x)
    np.testing.assert_array_equal(masked.keypoints, every.keypoints[mask[y, x]])


def test_superpoint_agrees_with_transformers(superpoint):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.SuperPointForKeypointDetection(transformers.SuperPointConfig()).eval()
    tensors = load_file(superpoint / "model.safetensors")
    model.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in tensors.items()})
    grey = np.float32(PHOTO @ [0.299, 0.587, 0.114] / 255)
    with torch.no_grad():
        output = model(torch.from_numpy(grey).expand(1, 3, -1, -1))
    keypoints = np.rint(output.keypoints[0].numpy() * grey.shape[::-1])
    # transformers keeps the right and bottom borders.
    inside = (keypoints < np.array(grey.shape[::-1]) // 8 * 8 - 4).all(axis=1)
    expected = keypoints, output.scores[0].numpy(), output.descriptors[0].numpy()
    found = extract(PHOTO, "superpoint", weights=superpoint, device="cpu")
    assert_agree(found, *(part[inside] for part in expected))
    in_float64 = ts.vision.Features(*extractors.superpoint(tensors, PHOTO), None, None)
    assert_agree(in_float64, *(part[inside] for part in expected))


@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (8, 8)])
def test_tiny_images_have_no_features_for_superpoint(superpoint, shape):
    image = np.zeros(shape, np.uint8)
    assert extract(image, "superpoint", weights=superpoint, device="cpu").descriptors.shape == (0, 256)


@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (8, 8)])
def test_tiny_images_have_no_features_for_alike(models, shape):
    found = extract(np.zeros(shape, np.uint8), "alike", weights=models / "alike-t.safetensors", device="cpu")
    assert found.descriptors.shape == (0, 64)


def test_a_changed_file_is_loaded_again(models, tmp_path):
    path = tmp_path / "alike.safetensors"
    for model, width in (("t", 64), ("n", 128)):
        shutil.copyfile(models / f"alike-{model}.safetensors", path)
        assert extract(PHOTO, "alike", weights=path, device="cpu").descriptors.shape[1] == width


def test_wrong_weights_are_explained(superpoint):
    with pytest.raises(ValueError, match="needs weights"):
        extract(PHOTO, "alike")
    with pytest.raises(TypeError, match="a path or a hub name"):
        extract(PHOTO, "alike", weights=3)
    with pytest.raises(ValueError, match=r"block1\.conv1\.weight"):
        extract(PHOTO, "alike", weights=superpoint)


def test_the_command_matches_as_match_images_does(models, tmp_path, capsys):
    photo, weights = data.astronaut(), models / "alike-t.safetensors"
    paths = [str(tmp_path / name) for name in ("a.png", "b.png")]
    for path, crop in zip(paths, (photo[:200, 100:340], photo[7:207, 111:351]), strict=True):
        Image.fromarray(crop).save(path)
    found = ts.vision.match_images(
        *paths, extractor="alike", weights=weights, geometry="homography", device="cpu"
    )
    assert found.inliers.sum() > 50
    np.testing.assert_allclose(np.median(found.points0 - found.points1, axis=0), [11, 7], atol=0.1)

    command = ["match", *paths, "--device", "cpu", "--geometry", "homography", "--json"]
    assert main([*command, "--extractor", "alike", "--weights", str(weights)]) == 0
    assert json.loads(capsys.readouterr().out)["matches"] == len(found.points0)
    for wrong in (["--extractor", "alike"], ["--weights", str(weights)], ["--extractor", "orb"]):
        assert main([*command, *wrong]) == 2
        assert "--extractor" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_alike_fits_the_least_webgpu_limits(minimal_webgpu, alike):
    options = {"weights": alike, "mask": PHOTO[..., 0] > 20, "max_keypoints": 12}
    found, expected = (extract(PHOTO, "alike", device=d, **options) for d in (minimal_webgpu, "cpu"))
    assert_agree(found, *expected[:3])


@pytest.mark.exhaustive
def test_the_kernels_compile_as_cuda(superpoint, alike):
    pytest.importorskip("cupy")
    device = CompileForCuda(75, tensor_cores=False)
    options = {"mask": PHOTO[..., 0] > 20, "max_keypoints": 12, "device": device}
    ts.vision.extract(PHOTO, "alike", weights=alike, **options)
    ts.vision.extract(PHOTO, "superpoint", weights=superpoint, **options)
    expected = {"max_filter_kernel", "descriptors_from_corners_kernel", "descriptors_from_map_kernel"}
    assert expected <= {cubin.name for cubin in device.built}
