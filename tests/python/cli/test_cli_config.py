"""`shardkeep config`."""

import json
from pathlib import Path

import pytest
import tomllib
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.utils import ComputeEnvironment, DistributedType

from ranks import cli, report


def translate(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    result = cli("config", name)
    assert result.returncode == 0, result.stderr
    Path("shardkeep.toml").write_text(result.stdout)
    assert report("config", "shardkeep.toml")["warnings"] == []
    return tomllib.loads(result.stdout)["strategy"], result.stderr


def refusal(name, text):
    Path(name).write_text(text)
    return report("config", name, status=1)["error"]


def fsdp(*lines):
    return "distributed_type: FSDP\nfsdp_config:\n" + "".join(f"  {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (fsdp("fsdp_sharding_strategy: 1"), "full_shard"),
        (fsdp("fsdp_sharding_strategy: '2'"), "shard_grad_op"),
        (fsdp("fsdp_sharding_strategy: NO_SHARD"), "ddp"),
        (fsdp("sharding_strategy: hybrid_shard_zero2"), "shard_grad_op"),
        (fsdp("fsdp_version: 2"), "full_shard"),
        (fsdp("fsdp_version: 2", "fsdp_reshard_after_forward: False"), "shard_grad_op"),
        ("distributed_type: MULTI_GPU", "auto"),
        ("distributed_type: 'NO'", "auto"),
    ],
)
def test_accelerates_spellings_old_and_new(text, name):
    assert translate("a.yaml", text) == ({"name": name}, "")


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_a_file_that_accelerate_writes(suffix):
    config = ClusterConfig(
        ComputeEnvironment.LOCAL_MACHINE,
        DistributedType.FSDP,
        mixed_precision="bf16",
        use_cpu=False,
        debug=False,
        num_processes=8,
        fsdp_config={
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_transformer_layer_cls_to_wrap": "Block, Head",
        },
    )
    getattr(config, f"to_{suffix}_file")("written")
    expected = {"name": "full_shard", "units": ["Block", "Head"], "compute": "bf16"}
    assert translate(f"a.{suffix}", Path("written").read_text()) == (expected, "")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"train_batch_size": 8}, {"name": "ddp"}),
        ({"zero_optimization": True}, {"name": "zero", "options": {"stage": 1}}),
        ({"zero_optimization": {"stage": "auto"}, "fp16": {"enabled": "auto"}}, {"name": "auto"}),
        (
            {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}},
            {"name": "zero", "compute": "bf16", "options": {"stage": 3}},
        ),
    ],
)
def test_deepspeeds_json(config, expected):
    assert translate("ds.json", json.dumps(config)) == (expected, "")


def test_deepspeed_by_way_of_accelerate():
    plugin = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  "
    assert translate("a.yaml", plugin + "zero_stage: 3")[0]["options"] == {"stage": 3}
    Path("mes réglages.json").write_text('{\n// mine\nzero_optimization: {"stage": 1,},\n}')
    named = translate("a.yaml", plugin + "deepspeed_config_file: mes réglages.json")
    assert named == ({"name": "zero", "options": {"stage": 1}}, "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", fsdp("fsdp_sharding_strategy: SHARD_GRAD_OP") + "mixed_precision: BF16\n"),
        ("a.json", '{\n"zero_optimization": {"stage": 2},\n"bf16": {"enabled": true}\n}\n'),
    ],
)
def test_files_as_people_save_them(name, text):
    clean = translate(name, text)
    assert clean[0]["compute"] == "bf16"
    assert translate(f"é {name.upper()}", "\ufeff" + text.replace("\n", " \r\n")) == clean
    assert translate(name, text.lower().replace("true", "True")) == clean


def test_unknown_keys_are_warned_of_with_the_nearest():
    _, warnings = translate("a.yaml", fsdp("fsdp_sharding_stratgy: 2"))
    assert "line 3: unknown key 'fsdp_sharding_stratgy'" in warnings
    assert "the nearest is 'fsdp_sharding_strategy'" in warnings
    _, warnings = translate("a.json", '{"zero_optimization": {"stag": 2}}')
    assert "the nearest is 'stage'" in warnings


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "[checkpoint]\nkept = 2", "line 2"),
        ("a.toml", "strategy.name = 'zeros'", "zeros"),
        ("a.toml", "[strategy]\nname = 'zero'\noptions.stage = 4", "stage"),
        ("a.yaml", "", "has no keys"),
        ("a.yaml", "a: [\n", "not valid YAML"),
        ("a.yaml", "distributed_type: MEGATRON_LM", "one that Shardkeep supports"),
        ("a.yaml", fsdp("fsdp_sharding_strategy: 6"), "line 3: fsdp_config.fsdp_sharding_strategy"),
        (
            "a.yaml",
            fsdp("auto_wrap_policy: TRANSFORMER_BASED_WRAP", 'transformer_layer_cls_to_wrap: a"]'),
            "names of classes",
        ),
        ("a.json", '{"zero_optimization": {"stage": 2}', "the closing } is missing"),
        ("a.json", '{"zero_optimization": {"offload_param": {"device": "nvme"}}}', "NVMe"),
        ("a.json", '{"model_type": "gpt2"}', "neither"),
        pytest.param("a.json", "[" * 100_000, "nested more than 64", id="deep JSON"),
        pytest.param("a.yaml", "[" * 1000, "nested more than 64", id="deep YAML"),
        pytest.param("a.yaml", "#" * 2_000_000, "1048576", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, text, message):
    assert message in refusal(name, text)
