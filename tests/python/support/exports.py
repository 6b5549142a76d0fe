"""Saving objects, and comparing the folders that are made of them."""

import json
from pathlib import Path

from safetensors.torch import load_file

import shardkeep
from training import assert_same


def save(path="saved", **objects):
    with shardkeep.Keeper() as keeper:
        keeper.track(**objects)
        keeper.save(path)


def contents(folder):
    return {
        str(path.relative_to(folder)): load_file(path)
        if "tensors" in path.suffix
        else path.read_text()
        for path in Path(folder).rglob("*.*")
        if path.name != "README.md"  # PEFT's model card
    }


def assert_same_folder(actual, expected):
    actual, expected = contents(actual), contents(expected)
    assert actual.keys() == expected.keys()
    for name, content in expected.items():
        if isinstance(content, dict):
            assert_same(actual[name], content)
        else:
            assert json.loads(actual[name]) == json.loads(content), name
