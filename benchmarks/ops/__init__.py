"""The rows. Each module in NAMES has a function `rows(device)` that yields the rows for that device."""

NAMES = (
    "arrays",
    "products",
    "attention",
    "match",
    "nearest",
    "sift",
    "quality",
    "startup",
    "geometry",
    "linalg",
)
