"""The rows. Each module in NAMES has a function `rows(device)` that yields the rows for that device."""

NAMES = (
    "match", "nearest", "sift", "geometry", "quality", "arrays", "products", "attention", "pool", "conv", "resample",
    "linalg", "everyday", "gradients", "networks", "resnet", "alike", "aliked", "vit", "collect", "sizes",
    "startup", "first_calls",
)  # fmt: skip
