"""How the lists in private_names.py and patching.py differ for older versions of a package."""

import functools
import pkgutil

from shardkeep._compat import versions

# Each with a function that did the same before it, and took the same arguments.
_FORMER_NAMES = {
    "torch.distributed:ProcessGroup.shutdown": (
        "torch.distributed.distributed_c10d:_shutdown_backend"
    ),
    "torch.distributed.device_mesh:DeviceMesh._get_root_mesh": (
        "torch.distributed.device_mesh:_mesh_resources.get_root_mesh"
    ),
}

# The features that only some versions have: the package, the first that is known to have it, and
# the first that has it no longer.
_SPANS = {
    "skipped calls": ("torch", "2.7", None),
    "several version counters": ("torch", "2.7", None),
    "FSDP2's outermost unit": ("torch", "2.8", None),
    "DCP's stagers": ("torch", "2.9", None),
    "FSDP2's lasting padding": ("torch", "2.11", None),
    "FSDP2 without an optimizer": ("accelerate", "1.16", None),
    "exact state of a stream": ("datasets", "3.6", None),
    "from_pretrained": ("transformers", "5", None),
    "from_pretrained's account": ("transformers", "5.1", None),
    "from_pretrained's renaming": ("transformers", "0", "5"),
    "Trainer's batches with no step": ("transformers", "0", "4.52"),
    "Trainer's epochs": ("transformers", "5.3", None),
    "Trainer's undivided loop": ("transformers", "0", "5.3"),
}


@functools.cache
def has(feature: str) -> bool:
    """Whether the installed version should have it."""
    if feature not in _SPANS:
        return True
    package, first, end = _SPANS[feature]
    version = versions.of(package)
    return not versions.is_before(version, first) and (not end or versions.is_before(version, end))


def here(target: str) -> str:
    """What the installed version calls `target`, which is "module:name"."""
    if target in _FORMER_NAMES:
        try:
            pkgutil.resolve_name(target)
        except AttributeError:
            return _FORMER_NAMES[target]
    return target
