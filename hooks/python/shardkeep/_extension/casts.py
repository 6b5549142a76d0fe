"""Has `to()` and its kind do on a prepared, sharded model what they do on the unwrapped one."""

import functools
from typing import Any

from torch import nn

from shardkeep._compat.patching import patch
from shardkeep._runtime.lifetime import open_keepers
from shardkeep._unwrap.model import WholeModel


def route_casts(whole: WholeModel) -> None:
    _install_patches()
    whole.takes_casts = True


def _around_apply(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    on_shards = functools.partial(original, module, *args, **kwargs)
    for whole in (whole for keeper in open_keepers() for whole in keeper._wholes.values()):
        if whole.takes_casts and whole.tracked.module is module and args:
            whole.convert(whole.tracked.structure.modules[0], args[0], on_shards)
            return module
    return on_shards()


@functools.cache
def _install_patches() -> None:
    patch("torch.nn:Module._apply", _around_apply)
    patch("torch.distributed.fsdp:FSDPModule._apply", _around_apply)
