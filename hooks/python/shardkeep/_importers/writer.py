"""Has core save what was read, as the one rank of a job."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from shardkeep._compat.process_group import Members
from shardkeep._core.description import Description
from shardkeep._core.handle import Core
from shardkeep._ffi.abi import Flag, Kind
from shardkeep._importers import progress
from shardkeep._importers.contents import Contents, Model, Optimizer, Other
from shardkeep._runtime.callbacks import Callbacks
from shardkeep._tracked.described import Described
from shardkeep._tracked.registry import Registry
from shardkeep._tree import tensors_in
from shardkeep.errors import Error

_POOL_MIB = 64
_COUNTER = "@steps"


def write(contents: Contents, out: Path, warn: Callable[[str], None]) -> None:
    descriptions = _describe(contents, warn)
    steps = _count_steps(contents)
    if not steps:  # core takes the job's step from its first optimizer
        steps[_COUNTER] = contents.step or 0
        descriptions.append(Description(_COUNTER, Kind.OPTIMIZER, flags=Flag.LEFT_OUT))
    registry = Registry(0)
    registry.objects = {one.name: Described(one) for one in descriptions}
    core = Core({"checkpoint": {"pool_mib": _POOL_MIB}}, Callbacks(registry, Members()))
    try:
        core.track(list(registry.objects))
        for name, count in steps.items():
            core.set_steps(name, count)
        expected = max(sum(map(_bytes_in, contents.objects.values())), 1)
        with progress.showing("writing", lambda: _bytes_staged(out) / expected):
            core.save_with(
                lambda folder, *_: _copy(contents.attached, Path(folder)),
                out,
                one_file=contents.is_one_file and not out.is_dir(),
            ).wait()
    except BaseException as failure:
        core.close(failure)
        raise
    core.close(None)


def _describe(contents: Contents, warn: Callable[[str], None]) -> list[Description]:
    descriptions = []
    for name, one in contents.objects.items():
        try:
            descriptions.append(one.describe(name))
        except Error as error:
            if not isinstance(one, Other):
                raise
            warn(f"'{name}' is left out: {error}")
        if isinstance(one, Model) and one.lacks_frozen:
            warn(
                f"the source lacks the frozen weights of '{name}'; a load leaves them as "
                "they are, so have the script load its base model first"
            )
    return descriptions


def _count_steps(contents: Contents) -> dict[str, int]:
    optimizers = [(k, one) for k, one in contents.objects.items() if isinstance(one, Optimizer)]
    return {
        name: (index and one.count_steps()) or contents.step or 0
        for index, (name, one) in enumerate(optimizers)
    }


def _copy(paths: list[Path], folder: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, folder / path.name)


def _bytes_in(one: Model | Optimizer | Other) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(list(vars(one).values())))


def _bytes_staged(out: Path) -> int:
    with contextlib.suppress(OSError):  # the commit moves them
        folder = out if out.exists() else out.parent
        return sum(file.stat().st_size for file in folder.glob("_shardkeep-*/*.safetensors"))
    return 0
