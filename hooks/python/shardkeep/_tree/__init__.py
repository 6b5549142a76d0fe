"""Nested Python state as JSON, with its tensors set aside. See docs/reference/format.md."""

from shardkeep._tree.codec import Context, decode, encode, member, pairs_in
from shardkeep._tree.forms import form_of, has_usual_strides, in_form
from shardkeep._tree.instances import leaves_in, tensors_in
from shardkeep._tree.overlaps import find_overlaps, overlap_again

__all__ = [
    "Context",
    "decode",
    "encode",
    "find_overlaps",
    "form_of",
    "has_usual_strides",
    "in_form",
    "leaves_in",
    "member",
    "overlap_again",
    "pairs_in",
    "tensors_in",
]
