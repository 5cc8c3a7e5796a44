"""LightGlue in float64 NumPy, a small seeded model, and pairs that take it down each of its paths."""

import numpy as np

import tensight as ts
from support.reference import ACTIVATIONS, layer_norm, linear, normalize, softmax

SIZE = (320, 240)
WIDTH, INPUTS, LAYERS = 128, 64, 3
sigmoid = ACTIVATIONS["sigmoid"]


def weights(inputs=INPUTS):
    """Tokens stay near their descriptors, so that like ones match.

    A descriptor's first number says at which layer it is settled, and its second whether it is matchable.
    """
    rng, tensors = np.random.default_rng(0), {}

    def add(name, weight, bias=None):
        bias = rng.normal(0, 0.02, len(weight)) if bias is None else bias
        tensors.update({f"{name}.weight": np.float32(weight), f"{name}.bias": np.float32(bias)})

    def random(outputs, inputs):
        return rng.normal(0, inputs**-0.5, (outputs, inputs))

    add("input_proj", 8 * np.eye(WIDTH, inputs))
    tensors["posenc.Wr.weight"] = np.float32(rng.normal(0, 2, (32, 2)))
    for n in range(LAYERS):
        projections = {"self_attn.Wqkv": 3, "self_attn.out_proj": 1}
        projections |= {f"cross_attn.to_{name}": 1 for name in ("qk", "v", "out")}
        for name, count in projections.items():
            add(f"transformers.{n}.{name}", 2 * random(count * WIDTH, WIDTH))
        for block in (f"transformers.{n}.{kind}_attn.ffn" for kind in ("self", "cross")):
            add(f"{block}.0", random(2 * WIDTH, 2 * WIDTH))
            add(f"{block}.1", rng.normal(1, 0.1, 2 * WIDTH))
            add(f"{block}.3", 0.3 * random(WIDTH, 2 * WIDTH) * (np.arange(WIDTH) > 1)[:, None])
        add(f"log_assignment.{n}.final_proj", 1.2 * np.eye(WIDTH))
        add(f"log_assignment.{n}.matchability", 4 * np.eye(1, WIDTH, 1), [3])
        if n < LAYERS - 1:
            add(f"token_confidence.{n}.token.0", 10 * np.eye(1, WIDTH), [16 * n + 10])
    return tensors


def pair(counts, settled_after, seed=0):
    """Two photos' (keypoints, descriptors). A fifth are unmatchable, and half are settled only after so many layers."""
    rng, most = np.random.default_rng(seed), max(counts)
    shared = normalize(rng.normal(size=(most, INPUTS)))
    shared[:, 0] = -0.2 * (settled_after - 1) * (rng.random(most) < 0.5)
    shared[:, 1] = -0.3 * (rng.random(most) < 0.2)
    noise = 0.05 * (np.arange(INPUTS) > 1)
    return [
        (
            np.float32(rng.uniform(0, SIZE, (n, 2))),
            np.float32(rng.normal(shared[rng.permutation(most)[:n]], noise)),
        )
        for n in counts
    ]


def as_features(photo, device="cpu"):
    points, descriptors = (ts.asarray(x, device=device) for x in photo)
    return ts.vision.Features(points, None, descriptors, None, None)._replace(image_size=SIZE)


def match(tensors, photos, size=SIZE):
    """The matches, their scores and the number of layers that ran."""

    def dense(name, x):
        return linear(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    def heads(x):
        return x.reshape(len(x), -1, 64).swapaxes(0, 1)

    def updated(block, output, x, q, k, v):
        message = dense(f"{block}.{output}", np.concatenate(softmax(q @ k.mT / 8) @ v, axis=1))
        hidden = layer_norm(dense(f"{block}.ffn.0", np.hstack([x, message])))
        hidden = hidden * tensors[f"{block}.ffn.1.weight"] + tensors[f"{block}.ffn.1.bias"]
        return x + dense(f"{block}.ffn.3", ACTIVATIONS["gelu"](hidden))

    def within(block, x, points):
        q, k, v = (heads(dense(f"{block}.Wqkv", x)[:, n::3]).copy() for n in range(3))
        turns = np.exp(1j * (2 * points - size) / max(size) @ tensors["posenc.Wr.weight"].T)
        return updated(
            block, "out_proj", x, *((each.view(complex) * turns).view(float) for each in (q, k)), v
        )

    depth = sum(name.endswith("final_proj.bias") for name in tensors)
    xs, kept = [dense("input_proj", x) for _, x in photos], [np.arange(len(x)) for _, x in photos]
    for n in range(depth):
        xs = [
            within(f"transformers.{n}.self_attn", x, photo[0][rows])
            for x, photo, rows in zip(xs, photos, kept, strict=True)
        ]
        block = f"transformers.{n}.cross_attn"
        qk, v = ([heads(dense(f"{block}.{name}", x)) for x in xs] for name in ("to_qk", "to_v"))
        xs = [updated(block, "to_out", xs[side], qk[side], qk[1 - side], v[1 - side]) for side in (0, 1)]
        matchable = [sigmoid(dense(f"log_assignment.{n}.matchability", x))[:, 0] for x in xs]
        if n == depth - 1:
            break
        least = 0.8 + 0.1 * np.exp(-4 * n / depth)
        unsettled = [sigmoid(dense(f"token_confidence.{n}.token.0", x))[:, 0] < least for x in xs]
        if sum(map(np.sum, unsettled)) < 0.05 * sum(len(x) for _, x in photos):
            break
        for side in 0, 1:
            stays = unsettled[side] | (matchable[side] > 0.01)
            xs[side], kept[side] = xs[side][stays], kept[side][stays]
    a, b = (dense(f"log_assignment.{n}.final_proj", x) for x in xs)
    similarities = a @ b.T / np.sqrt(a.shape[1])
    scores = softmax(similarities, 0) * softmax(similarities, 1) * np.outer(*matchable)
    first, second = np.nonzero(
        (scores == scores.max(0)) & (scores == scores.max(1)[:, None]) & (scores > 0.1)
    )
    return np.stack([kept[0][first], kept[1][second]], 1), scores[first, second], n + 1
