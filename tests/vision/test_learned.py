"""The published extractors against float64 on seeded weights, and against their authors' output and peers."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from skimage import data

import tensight as ts
from support import extractors
from support.devices import required
from support.offline import CompileForCuda
from tensight.cli import main
from tensight.vision.learned import published
from tensight.vision.planes import as_planes
from tensight.vision.reduction import reduced_size
from tensight.vision.sift.contrast import measure_contrast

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


@pytest.fixture(scope="module")
def aliked(tmp_path_factory):
    return saved(extractors.aliked_weights(), tmp_path_factory.mktemp("aliked"))


@pytest.mark.parametrize("name", ["superpoint", "alike", "aliked"])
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


@pytest.mark.parametrize("name", ["aliked-t16", "aliked-n16"])
def test_the_reference_for_aliked_agrees_with_kornia(name, torch, request):
    tensors = extractors.aliked_weights(64)
    if name == "aliked-n16":
        tensors = ts.nn.load_weights(request.getfixturevalue("models") / f"{name}.pth")
        tensors = {key: tensors[key].copy() for key in tensors}
    network = pytest.importorskip("kornia.feature").ALIKED(name).eval()
    network.load_state_dict({key: torch.from_numpy(value) for key, value in tensors.items()}, strict=False)
    with torch.no_grad():
        (expected,) = network(torch.from_numpy(PHOTO).permute(2, 0, 1)[None] / 255)
    found = ts.vision.Features(*extractors.aliked(tensors, PHOTO), None, None)
    assert_agree(
        found, *(x.numpy() for x in (expected.keypoints, expected.keypoint_scores, expected.descriptors))
    )


@pytest.mark.exhaustive
@pytest.mark.slow_in_software
def test_aliked_agrees_with_float64_on_its_authors_weights(device, models):
    path = models / "aliked-n16.pth"
    tensors = ts.nn.load_weights(path)
    expected = extractors.aliked({name: tensors[name] for name in tensors}, PHOTO)
    assert_agree(extract(PHOTO, "aliked", weights=path, device=device), *expected)


@pytest.mark.exhaustive
def test_aliked_on_cuda_takes_narrower_levels_and_more_samples(tmp_path):
    """As t16 and n32 have. A level is then narrower than a warp. It compiles too much to run without a GPU."""
    tensors = extractors.aliked_weights(64, 32)
    found = extract(PHOTO, "aliked", weights=saved(tensors, tmp_path), device=required("cuda"))
    assert_agree(found, *extractors.aliked(tensors, PHOTO))


def test_aliked_stretches_a_dim_image_whatever_is_masked_or_stamped_on_it(device):
    def deviation(image, mask=None):
        image = ts.asarray(image, device=device)
        planes = published._stretched(as_planes(image, 1), measure_contrast(image, mask))
        return np.asarray(planes)[0, 4:, :60].std()

    assert deviation(PHOTO) == pytest.approx((PHOTO[4:, :60] @ [0.299, 0.587, 0.114]).std() / 255)
    assert [deviation(PHOTO // n) for n in (4, 5)] == pytest.approx([deviation(PHOTO // 16)] * 2, rel=0.03)
    stamped, half = PHOTO // 16, PHOTO // 16
    stamped[:4, :30:2], half[:, 60:] = 255, PHOTO[:, 60:]
    assert deviation(stamped) == pytest.approx(deviation(PHOTO // 16), rel=0.03)
    mask = ts.asarray(np.indices(PHOTO.shape[:2])[1] < 60, device=device)
    assert deviation(half, mask) == pytest.approx(0.1, rel=0.05)


def test_aliked_finds_the_same_in_dim_images_of_any_gain(aliked):
    grey = PHOTO.mean(axis=2, keepdims=True).repeat(3, axis=2) / 255
    dim, dimmer = (np.float32(0.5 + (grey - grey.mean()) / n) for n in (5, 20))
    assert_agree(
        extract(dimmer, "aliked", weights=aliked, device="cpu"),
        *extract(dim, "aliked", weights=aliked, device="cpu")[:3],
    )
    with pytest.raises(FileNotFoundError, match="aliked-t16, aliked-n16, aliked-n16rot, aliked-n32"):
        extract(PHOTO, "aliked", weights="aliked-n64")


def test_a_large_image_is_reduced_and_its_keypoints_are_in_its_own_pixels(alike):
    large = np.asarray(Image.fromarray(PHOTO).resize((212, 150)))
    mask = np.arange(212) + np.zeros((150, 1)) < 101
    small = ts.resize(large, PHOTO.shape[:2], antialias=True, layout="channels_last")
    expected = extract(small, "alike", weights=alike, device="cpu")
    found = ts.vision.extract(large, "alike", weights=alike, max_size=106, device="cpu")
    np.testing.assert_allclose(found.keypoints, 2 * expected.keypoints + 0.5, atol=1e-4)
    assert (found.image_size, set(found.scales.tolist())) == ((212, 150), {2})
    masked = extract(large, "alike", weights=alike, max_size=106, mask=mask, device="cpu")
    assert 90 < masked.keypoints[:, 0].max() < 100.5


def test_an_image_is_reduced_until_the_device_can_bind_its_largest_map(minimal_webgpu):
    image = ts.broadcast_to(ts.zeros(1, "uint8", device=minimal_webgpu), (3000, 4000))
    height, width = reduced_size(image, 3200, 256)
    assert 0.8 < height * width * 256 / minimal_webgpu.binding_limit < 1
    assert width / height == pytest.approx(4 / 3, rel=0.01)


def test_features_know_their_extractor_and_a_mismatched_pair_is_refused(alike, tmp_path):
    other = saved({name: 0.9 * value for name, value in extractors.alike_weights().items()}, tmp_path)
    first, second = (ts.vision.extract(PHOTO, "alike", weights=each, device="cpu") for each in (alike, other))
    restored = pickle.loads(pickle.dumps(first._replace(scores=first.scores)))
    assert (restored.extractor, restored.image_size, len(restored)) == ("alike", (106, 75), 5)
    with pytest.raises(ValueError, match="different weights"):
        ts.vision.match_features(first, second)
    with pytest.raises(ValueError, match='from "alike" and "sift"'):
        ts.vision.match_features(first, ts.vision.extract(PHOTO, device="cpu"))
    moved = ts.vision.extract(data.astronaut()[63:138, 175:281], "alike", weights=alike, device="cpu")
    auto, loose, strict = (
        ts.vision.match_features(first, moved, geometry=None, ratio=ratio).indices.tolist()
        for ratio in ("auto", 0.9, 0.8)
    )
    assert auto == loose != strict


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_photo_is_matched(models, turns):
    first, second = data.astronaut()[:200, 100:340], np.rot90(data.astronaut()[7:207, 111:351], -turns)
    options = {
        "extractor": "alike",
        "weights": models / "alike-t.safetensors",
        "geometry": "homography",
        "device": "cpu",
    }
    found = ts.vision.match_images(first, second, mask1=np.ones(second.shape[:2]), **options)
    assert found.quarter_turns == turns
    assert (
        found.inliers.sum()
        > 5 * ts.vision.match_images(first, second, try_turns=False, **options).inliers.sum() + 50
    )
    # Each pixel of this holds its own place in the first photo.
    origins = np.rot90(np.indices((240, 200)).T + np.array([11, 7]), -turns)
    columns, rows = np.rint(found.points1).astype(int).T
    np.testing.assert_allclose(
        (origins[rows, columns] - found.points0)[found.inliers].mean(axis=0), 0, atol=0.15
    )
    np.testing.assert_array_equal(found.keypoints1[found.indices[:, 1]], found.points1)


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
