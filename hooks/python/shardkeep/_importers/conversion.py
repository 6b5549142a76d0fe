"""One import, from the request to the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardkeep._importers import dcp, frameworks, lightning, plain, writer, written
from shardkeep._importers.contents import Contents, Model, Optimizer
from shardkeep._importers.reading import Reading
from shardkeep._importers.request import CallError, Request
from shardkeep.errors import Error

_READERS: dict[str, Callable[[Path, Reading], Contents]] = {
    "accelerate": frameworks.read_accelerate,
    "trainer": frameworks.read_trainer,
    "deepspeed": lightning.read_deepspeed,
    "lightning": lightning.read_sharded,
    "dcp": dcp.read,
    "torch": plain.read,
    "safetensors": plain.read,
}


def convert(request: Request) -> dict[str, Any]:
    reading = Reading(request.out, request.allow_pickle)
    try:
        contents = _READERS[request.format](request.source, reading)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        # A pickle can hold anything in any place.
        raise Error(
            f"{request.source} is not laid out as {request.format} checkpoints are: {error!r}"
        ) from error
    if not any(isinstance(one, Model | Optimizer) for one in contents.objects.values()):
        raise Error(f"{request.source} has neither weights nor optimizer state")
    _rename_model(contents, request.object)
    contents.step = _step(contents, reading) if request.step is None else request.step
    writer.write(contents, request.out, reading.warn)

    return {
        "path": str(request.out),
        "source": str(request.source),
        "format": request.format,
        **written.summarize(request.out),
        "warnings": reading.warnings,
    }


def _rename_model(contents: Contents, name: str) -> None:
    objects = contents.objects
    if name == "model":
        return
    if "model" not in objects or name in objects:
        raise CallError(
            f"--object cannot rename 'model' to '{name}': the source has {', '.join(objects)}"
        )
    contents.objects = {name if key == "model" else key: one for key, one in objects.items()}


def _step(contents: Contents, reading: Reading) -> int:
    if contents.step is not None:
        return contents.step
    first = next((one for one in contents.objects.values() if isinstance(one, Optimizer)), None)
    counted = first.count_steps() if first else 0
    if counted is None:
        reading.warn("the source does not say its step, so that is 0; give it with --step")
    return counted or 0
