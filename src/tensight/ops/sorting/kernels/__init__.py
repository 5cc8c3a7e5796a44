"""The sorts of long rows. Short ones share the bitonic network of `top_k`."""
