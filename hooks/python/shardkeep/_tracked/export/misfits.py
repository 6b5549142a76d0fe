"""Tells a failure that is due to a library's version from one that is due to the model."""

import traceback

from torch import nn

from shardkeep._compat import versions

_OF_A_WRONG_CALL = AttributeError, ImportError, KeyError, TypeError


def find_packages(model: nn.Module) -> list[str]:
    """Those that it is made with, and whose versions are outside their ranges."""
    kinds = {kind for one in set(map(type, model.modules())) for kind in one.__mro__}
    packages = {kind.__module__.partition(".")[0] for kind in kinds} & versions.RANGES.keys()
    return sorted(one for one in packages if versions.describe_misfit(one, versions.of(one)))


def is_our_wrong_call(error: Exception) -> bool:
    """Whether a library lacks a name or an argument that Shardkeep has used."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith("shardkeep.")
    return is_ours and isinstance(error, _OF_A_WRONG_CALL)
