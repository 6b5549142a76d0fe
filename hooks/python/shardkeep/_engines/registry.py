"""The engines that Shardkeep knows. The first that holds a weight speaks for it."""

from typing import TypeVar

from torch import nn

from shardkeep._engines import ddp, deepspeed, fsdp1, fsdp2, own, transformers
from shardkeep._engines.engine import Engine
from shardkeep.errors import RefusedError

Kind = TypeVar("Kind", bound=type[Engine])

BUILT_IN = (
    own.Own,
    deepspeed.DeepSpeed,
    fsdp2.Fsdp2,
    fsdp1.Fsdp1,
    ddp.Ddp,
    transformers.Transformers,
)
ENGINES: list[type[Engine]] = [*BUILT_IN]


def register_engine(kind: Kind) -> Kind:
    """Teaches Shardkeep an engine. Call it on all ranks, before the model is tracked.

    Args:
        kind: A subclass of `Engine`. It goes before those that are known already.

    Returns:
        `kind`, so that this can be a decorator.

    Raises:
        RefusedError: Its `packages` has the script itself.

    Example:
        @register_engine
        class Sliced(Engine): ...
    """
    if "__main__" in kind.packages:
        raise RefusedError(
            f"{kind.__name__}.packages has __main__, so whole copies would lose the script's own "
            "hooks too; move the engine to a module of its own"
        )
    if kind not in ENGINES:
        ENGINES.insert(0, kind)
    return kind


def find_engines(name: str, modules: list[nn.Module]) -> list[Engine]:
    return [engine for kind in ENGINES if (engine := kind.find(name, modules))]


def is_held(parameter: object) -> bool:
    return any(kind.holds(parameter) for kind in ENGINES)
