"""One model's weights as Hugging Face's libraries write them: a file, or an index and its files."""

from pathlib import Path
from typing import Any

from shardkeep._importers.reading import Reading, member_of, read_json
from shardkeep.errors import Error

_INDEX = ".index.json"


def find(folder: Path, *names: str) -> Path | None:
    """The first of these files, or of their indexes, that is there."""
    paths = (folder / f"{name}{suffix}" for name in names for suffix in ("", _INDEX))
    return next((path for path in paths if path.is_file()), None)


def files_of(path: Path) -> set[str]:
    return set(read_json(path)["weight_map"].values()) if path.name.endswith(_INDEX) else set()


def read(path: Path, reading: Reading) -> dict[str, Any]:
    if not path.name.endswith(_INDEX):
        return _read_file(path, reading)
    files = read_json(path)["weight_map"]
    parts = {
        name: _read_file(member_of(path.parent, name, path.name), reading)
        for name in set(files.values())
    }
    for key, name in files.items():
        if key not in parts[name]:
            raise Error(f"{path} puts {key} in {name}, which does not have it")
    return {key: parts[name][key] for key, name in files.items()}


def _read_file(path: Path, reading: Reading) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        return dict(reading.load(path))
    try:
        import safetensors.torch
    except ImportError as error:
        raise Error(f"reading {path} takes `pip install safetensors`") from error
    try:
        return dict(safetensors.torch.load_file(path))
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is cut short or damaged ({error})") from error
