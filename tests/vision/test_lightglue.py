"""LightGlue against float64 and kornia, alone and in batches, and through the public functions."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from skimage import data

import tensight as ts
from support import albums, extractors, lightglue
from support.devices import required
from support.lightglue import as_features
from support.offline import CompileForCuda
from tensight.cli import main
from tensight.models.lightglue.checkpoint import read_checkpoint
from tensight.models.lightglue.matcher import LightGlue, normalised

SCENE = data.astronaut()[60:135, 170:308]
TENSORS = lightglue.weights()
PAIRS = [lightglue.pair(counts, after) for counts, after in (((70, 53), 3), ((41, 90), 1), ((130, 66), 2))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save_file(TENSORS, folder / "lightglue.safetensors")
    save_file(aliked := extractors.aliked_weights(), folder / "aliked.safetensors")
    # A seeded extractor's descriptors are all much alike, so the matcher for them begins by whitening them.
    descriptors = extractors.aliked(aliked, SCENE)[2]
    variances, axes = np.linalg.eigh(np.cov(descriptors.T))
    weight = np.float32(2 * np.eye(lightglue.WIDTH, 24, -2) @ (axes / np.sqrt(variances)).T[-24:])
    whitening = {
        "input_proj.weight": weight,
        "input_proj.bias": np.float32(-weight @ descriptors.mean(axis=0)),
    }
    save_file(TENSORS | whitening, folder / "for_aliked.safetensors")
    return folder


@pytest.fixture
def options(folder):
    weights = {"weights": folder / "aliked.safetensors", "matcher_weights": folder / "for_aliked.safetensors"}
    return {"extractor": "aliked", "matcher": "lightglue", "device": "cpu", **weights}


@pytest.fixture
def published():
    if "TENSIGHT_TEST_LIGHTGLUE" not in os.environ:
        pytest.skip("TENSIGHT_TEST_LIGHTGLUE does not name aliked_lightglue.pth")
    return Path(os.environ["TENSIGHT_TEST_LIGHTGLUE"])


@cache
def expected(number):
    return lightglue.match(TENSORS, PAIRS[number])


def network(folder, device, *options):
    return LightGlue(read_checkpoint(ts.nn.load_weights(folder / "lightglue.safetensors")), device, *options)


def matched(model, pairs):
    points, descriptors = zip(*(photo for pair in pairs for photo in pair), strict=True)
    counts = np.array(list(map(len, points)))
    tables = np.concatenate(descriptors), normalised(np.concatenate(points), lightglue.SIZE)
    spans = np.stack([counts.cumsum() - counts, counts], 1).reshape(-1, 2, 2)
    return model.match(*(ts.asarray(table, device=model.device) for table in tables), spans)


def assert_agree(found, indices, scores, tolerance):
    ours, theirs = (dict(zip(map(tuple, i.tolist()), s, strict=True)) for i, s in (found, (indices, scores)))
    assert len(theirs) > 15
    assert len(ours.keys() & theirs.keys()) >= 0.98 * len(ours.keys() | theirs.keys())
    assert max(abs(ours[key] - theirs[key]) for key in ours.keys() & theirs.keys()) < tolerance


def test_each_device_agrees_with_float64_and_exits_at_the_same_layer(device, folder):
    model = network(folder, required(device))
    results = matched(model, PAIRS)
    assert [found.layers for found in results] == [expected(n)[2] for n in range(3)] == [3, 1, 2]
    for number, found in enumerate(results):
        assert_agree(
            found[:2],
            *expected(number)[:2],
            {"float32": 2e-4, "int16": 2e-3, "float16": 1e-2}[model.arithmetic],
        )


@pytest.mark.slow_in_software
def test_a_pair_s_result_does_not_depend_on_its_batch(device, folder):
    model = network(folder, required(device), None, True)
    empty = [PAIRS[0][0], tuple(x[:0] for x in PAIRS[0][1])]
    *together, nothing, _ = matched(model, [*PAIRS, empty, lightglue.pair((600, 555), 3)])
    assert nothing.indices.shape == (0, 2)
    for number, found in enumerate(together):
        assert_agree(found[:2], *expected(number)[:2], 1e-2)
        (alone,) = matched(model, [PAIRS[number]])
        assert found.layers == alone.layers == expected(number)[2]
        np.testing.assert_array_equal(found.indices, alone.indices)
        # Only tensor cores run batches by default, and there the bits are the same.
        np.testing.assert_allclose(
            found.scores, alone.scores, atol=0 if model.device.tensor_cores else 1e-4, rtol=0
        )


@pytest.mark.exhaustive
def test_the_kernels_compile_as_cuda(folder):
    pytest.importorskip("cupy")
    device = CompileForCuda(75, tensor_cores=False)
    matched(network(folder, device), PAIRS[:1])
    assert {"lightglue_hidden_kernel", "lightglue_best_columns_kernel"} <= {
        cubin.name for cubin in device.built
    }


def by_kornia(torch, tensors, photos, size, **shape):
    model = pytest.importorskip("kornia.feature").LightGlue(None, **shape).eval()
    model.load_state_dict({name: torch.tensor(tensors[name]) for name in tensors}, strict=False)
    given = {
        f"image{side}": {
            "keypoints": torch.tensor(points)[None],
            "descriptors": torch.tensor(x)[None],
            "image_size": torch.tensor([size]),
        }
        for side, (points, x) in enumerate(photos)
    }
    with torch.no_grad():
        found = model(given)
    return found["matches"][0].numpy(), found["scores"][0].numpy(), found["stop"]


def test_the_reference_agrees_with_kornia(torch):
    for number, pair in enumerate(PAIRS):
        shape = {"input_dim": 64, "descriptor_dim": 128, "num_heads": 2, "n_layers": 3}
        indices, scores, layers = by_kornia(torch, TENSORS, pair, lightglue.SIZE, **shape)
        assert_agree(expected(number)[:2], indices, scores, 1e-4)
        assert layers == expected(number)[2]


@pytest.mark.slow_in_software
def test_the_published_weights_agree_with_kornia_on_photos(device, torch, shared_data, published):
    aliked, photos = shared_data.parent / "models/aliked-n16.pth", []
    for number in 0, 3:
        with Image.open(shared_data / f"fountain/images/000{number}.jpg") as photo:
            small = photo.reduce(2)
        photos.append(ts.vision.extract(small, "aliked", weights=aliked, max_keypoints=400, device=device))
    found = ts.vision.match_features(*photos, matcher="lightglue", matcher_weights=published, geometry=None)
    arrays = [(np.asarray(each.keypoints), np.asarray(each.descriptors)) for each in photos]
    indices, scores, _ = by_kornia(torch, ts.nn.load_weights(published), arrays, small.size, input_dim=128)
    assert_agree((found.indices, found.scores), indices, scores, 0.05)


def test_the_authors_older_names_and_descriptors_as_wide_as_tokens_are_read(tmp_path):
    """As in the file for SuperPoint."""
    renamed = {}
    for name, tensor in TENSORS.items():
        parts = name.split(".")
        renamed[".".join([parts[2], parts[1], *parts[3:]] if parts[0] == "transformers" else parts)] = tensor
    weight, bias = (renamed.pop(f"input_proj.{part}") for part in ("weight", "bias"))
    save_file(renamed, tmp_path / "model.safetensors")
    features = (as_features((points, x @ weight.T + bias)) for points, x in PAIRS[0])
    found = ts.vision.match_features(*features, matcher="lightglue", matcher_weights=tmp_path, geometry=None)
    assert_agree((found.indices, found.scores), *expected(0)[:2], 2e-3)


def test_match_features_gives_indices_scores_and_distances(folder):
    lightglue_options = {"matcher": "lightglue", "matcher_weights": folder / "lightglue.safetensors"}
    found = ts.vision.match_features(*map(as_features, PAIRS[0]), geometry=None, **lightglue_options)
    assert_agree((found.indices, found.scores), *expected(0)[:2], 2e-3)
    (points0, a), (points1, b) = (
        [x[rows] for x in photo] for photo, rows in zip(PAIRS[0], found.indices.T, strict=True)
    )
    np.testing.assert_equal((found.points0, found.points1), (points0, points1))
    np.testing.assert_allclose(found.distances, np.linalg.norm(a - b, axis=1), atol=1e-5)
    points, size = PAIRS[0][1][0], lightglue.SIZE
    for turns in 1, 2, 3:  # in NumPy's float64, and of a photo that lies one more turn clockwise each time
        points, size = np.c_[size[1] - 1.0 - points[:, 1], points[:, 0]], size[::-1]
        lying = ts.vision.Features(points, None, np.float64(PAIRS[0][1][1]), None, None)
        lying = lying._replace(image_size=size, quarter_turns=turns)
        again = ts.vision.match_features(as_features(PAIRS[0][0]), lying, geometry=None, **lightglue_options)
        np.testing.assert_array_equal(again.indices, found.indices)
        np.testing.assert_allclose(again.scores, found.scores, atol=1e-3)
        np.testing.assert_allclose(again.keypoints1, points, atol=1e-3)
    for counts in (0, 5), (1, 1):
        few = (as_features([x[:n] for x in photo]) for photo, n in zip(PAIRS[0], counts, strict=True))
        found = ts.vision.match_features(*few, **lightglue_options)
        assert found.model is None
        assert len(found.indices) == len(found.scores) == len(found.distances) <= min(counts)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"extractor": "sift"}, {}, 'not for those of "sift"'),
        ({"image_size": None}, {}, "each image's size"),
        ({"descriptors": ts.zeros((70, 32), "float32", device="cpu")}, {}, "descriptors of 64 numbers"),
        (
            {"keypoints": np.zeros((20_000, 2)), "descriptors": np.zeros((20_000, 64))},
            {},
            "at most 16,384 keypoints",
        ),
        ({"keypoints": np.zeros((69, 2))}, {}, "keypoints must be"),
        (
            {"keypoints": np.zeros((70, 3))},
            {"matcher": "nearest", "matcher_weights": None},
            "keypoints must be",
        ),
        ({"image_size": (0, 0)}, {}, "image_size must be"),
        ({"image_size": (48, 64, 3)}, {}, "image_size must be"),
        ({"quarter_turns": 0.5}, {}, "quarter_turns must be"),
        ({}, {"ratio": 0.7}, 'are for matcher="nearest"'),
        ({}, {"matcher": "nearest"}, 'are for matcher="lightglue"'),
        ({}, {"matcher": "superglue"}, "matcher must be"),
        ({}, {"matcher_weights": None}, "unknown origin"),
    ],
)
def test_what_it_cannot_take_is_explained(folder, change, arguments, message):
    first, second = map(as_features, PAIRS[0])
    arguments = {"matcher": "lightglue", "matcher_weights": folder / "lightglue.safetensors"} | arguments
    with pytest.raises(ValueError, match=message):
        ts.vision.match_features(first._replace(**change), second, **arguments)


def crops(folder):
    """Of a size that the extractors' tests have compiled for."""
    folder.mkdir()
    for number in range(2):
        Image.fromarray(SCENE[:, 32 * number :][:, :106]).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def test_the_command_saves_what_match_images_finds(options, tmp_path, capsys):
    photos, flags = (
        crops(tmp_path / "photos"),
        [f"--{name.replace('_', '-')}={value}" for name, value in options.items()],
    )
    found = ts.vision.match_images(*photos, geometry=None, **options)
    assert (
        main(["match", *map(str, photos), *flags, "--geometry=none", "--json", f"-o{tmp_path}/out.npz"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["matches"] == len(found.indices) > 15
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_equal((saved["indices"], saved["scores"]), (found.indices, found.scores))
    for wrong in (["--matcher=lightglue"], [*flags, "--ratio=0.8"], [*flags, "--contrast=0.1"]):
        assert main(["match", *map(str, photos), *wrong]) == 2


def test_collect_matches_upright_photos_and_keeps_their_features_for_another_matcher(options, tmp_path):
    paths, out = crops(tmp_path / "photos"), tmp_path / "out"
    found = ts.vision.match_images(*paths, geometry=None, **options)
    with Image.open(paths[1]) as photo:
        (exif := Image.Exif())[0x0112] = 6
        photo.transpose(Image.Transpose.ROTATE_90).save(paths[1], exif=exif)
    assert ts.collect(tmp_path / "photos", out, **options).matched == 1
    stored = set(map(tuple, albums.pairs(out, "matches")["0.png", "1.png"].tolist()))
    assert len(stored ^ set(map(tuple, found.indices.tolist()))) <= 1  # its descriptors are stored in float16
    other = ts.collect(tmp_path / "photos", out, **options | {"matcher": "nearest", "matcher_weights": None})
    again = ts.collect(tmp_path / "photos", out, **options)
    assert (other.extracted, other.matched, again.extracted, again.matched) == (0, 1, 0, 0)


def test_collect_gives_lightglue_the_features_of_a_function(folder, tmp_path):
    paths, out = crops(tmp_path / "photos"), tmp_path / "out"
    filters = np.random.default_rng(0).standard_normal((lightglue.INPUTS, 3, 7, 7), np.float32)

    def function(image):
        return abs((maps := ts.conv2d(image - 0.5, filters, padding=3))[0]), maps

    matching = {"matcher": "lightglue", "matcher_weights": folder / "lightglue.safetensors"}
    found = ts.vision.match_images(*paths, extractor=function, geometry=None, device="cpu", **matching)
    with Image.open(paths[1]) as photo:
        (exif := Image.Exif())[0x0112] = 6
        photo.transpose(Image.Transpose.ROTATE_90).save(paths[1], exif=exif)
    ts.collect(tmp_path / "photos", out, extractor=function, device="cpu", **matching)
    stored = set(map(tuple, albums.pairs(out, "matches")["0.png", "1.png"].tolist()))
    assert stored == set(map(tuple, found.indices.tolist())) != set()
    assert [ts.collection.open(out).features(path.name, "cpu").quarter_turns for path in paths] == [0, 3]


@pytest.mark.exhaustive
@pytest.mark.slow_in_software
def test_collect_verifies_the_same_matches_whatever_else_is_in_the_folder(
    device, shared_data, published, tmp_path
):
    options = {
        "extractor": "aliked",
        "weights": shared_data.parent / "models/aliked-n16.pth",
        "device": device,
    }
    options |= {"matcher": "lightglue", "matcher_weights": published}
    for count in 2, 4:
        Image.new("RGB", albums.SIZE).save(albums.album(tmp_path / f"photos{count}", count) / "blank.png")
        assert ts.collect(tmp_path / f"photos{count}", tmp_path / f"out{count}", **options).unmatched == [
            "blank.png"
        ]
    few, many = (albums.pairs(tmp_path / f"out{count}")["0.png", "1.png"] for count in (2, 4))
    np.testing.assert_array_equal(few, many)
    points = albums.keypoints(tmp_path / "out2")
    shifts = points["0.png"][few[:, 0], :2] - points["1.png"][few[:, 1], :2]
    assert (abs(shifts - [albums.STEP, 0]).max(axis=1) < 1).sum() > 100
