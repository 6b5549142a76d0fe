"""What Shardkeep counts on in other libraries. test_packages.py runs it on the oldest torch."""

import pkgutil
from importlib.util import find_spec

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

import shardkeep
from ages import IS_NEWEST
from ranks import run
from shardkeep._compat import internals, older_names
from shardkeep._compat.patching import PATCHES
from shardkeep._compat.private_names import PRIVATE_NAMES
from training import Job

OF_FRAMEWORKS = {"Accelerator", "DeepSpeed", "from_pretrained", "from_pretrained's renaming"}
OF_FRAMEWORKS |= {"save hooks"}
OF_FRAMEWORKS |= {feature for feature in PRIVATE_NAMES if feature.startswith("Trainer")}
OF_LIGHTNING = {name for name in (*PRIVATE_NAMES, *PATCHES) if "lightning" in name.lower()}


def assert_all_are_there(features):
    for feature in features & PRIVATE_NAMES.keys():
        internals.require(feature)
    for target in (one for feature in features for one in PATCHES.get(feature, ())):
        assert callable(pkgutil.resolve_name(older_names.here(target.removesuffix(".*"))))


def test_the_names_of_torch_are_there():
    assert_all_are_there((PRIVATE_NAMES.keys() | PATCHES.keys()) - OF_FRAMEWORKS - OF_LIGHTNING)


def test_the_names_of_frameworks_are_there():
    run(1, lambda _: assert_all_are_there(OF_FRAMEWORKS))


@pytest.mark.skipif(not (IS_NEWEST or find_spec("pytorch_lightning")), reason="not installed")
def test_the_names_of_lightning_are_there():
    run(1, lambda _: assert_all_are_there(OF_LIGHTNING))


def test_an_attribute_of_instances_that_is_gone_is_named_with_the_version(monkeypatch):
    monkeypatch.setitem(PRIVATE_NAMES, "walking", {"torch.nn.modules.module": "._modules ._legs"})
    with pytest.raises(shardkeep.RefusedError) as raised:
        internals.require("walking")
    assert f"walking in torch {torch.__version__}" in str(raised.value)
    assert "torch.nn.modules.module has no _legs" in str(raised.value)


def test_a_function_to_patch_that_is_gone_is_named_when_its_engine_is_first_tracked():
    def rank_main(rank):
        from shardkeep._engines import fsdp2

        job = Job("full_shard")
        fsdp2._watch_replacements.cache_clear()
        del FSDPParam.reset_sharded_param
        with pytest.raises(shardkeep.RefusedError) as raised:
            job.keeper()
        return str(raised.value)

    (message,) = run(1, rank_main)
    assert f"FSDP2 in torch {torch.__version__}" in message
    assert "has no FSDPParam.reset_sharded_param" in message


def test_an_override_of_frameworks_that_would_never_be_called_is_refused():
    def rank_main(rank):
        import transformers

        from shardkeep.transformers import Trainer

        internals.require.cache_clear()
        del transformers.Trainer._save_checkpoint
        with pytest.raises(shardkeep.RefusedError, match=r"has no Trainer\._save_checkpoint"):
            Trainer(torch.nn.Linear(2, 2), transformers.TrainingArguments("out", use_cpu=True))

    run(1, rank_main)
