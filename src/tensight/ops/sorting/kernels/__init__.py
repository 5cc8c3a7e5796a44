"""The sorts of short and of long slices. Those between share the bitonic network of `top_k`."""
