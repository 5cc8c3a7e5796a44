"""Attention in one pass over the keys, with a running softmax, so that no matrix of scores is stored."""

from tensight.ops.attention.api import attention, multi_head_attention

__all__ = ["attention", "multi_head_attention"]
