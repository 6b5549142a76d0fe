"""transformers' DistributedConfig and Accelerate's ParallelismConfig."""

import os

import accelerate
import pytest
import torch
import transformers
from accelerate.utils import FullyShardedDataParallelPlugin

import shardkeep
from ages import needs
from frameworks import make_accelerator, pretend_to_have_gpus
from layouts import (
    cut_tensors,
    llama,
    needs_sharding_at_load,
    qwen_moe,
    ranks_for,
    sharded_at_load,
    sizes_in,
    tokens,
    whole,
)
from ranks import logged, run
from shardkeep.accelerate import Accelerator
from shardkeep.transformers import Trainer
from trainers import arguments, losses_of, make_trainer, weights_in
from training import assert_near, assert_same, seeded, under

ROWS = [{"input_ids": row, "labels": row} for step in range(8) for row in tokens(step)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.variant)


def train(layout, make=Trainer, resumed=None, **options):
    def script(rank):
        pretend_to_have_gpus("sharded" if layout else "local")
        model = (
            sharded_at_load("base", layout)
            if layout
            else transformers.AutoModelForCausalLM.from_pretrained("base")
        )
        sizes = sizes_in(layout)
        given = transformers.TrainingArguments(
            **{"output_dir": "run"} | options,
            use_cpu=not layout,
            per_device_train_batch_size=8 // sizes.get("fsdp", 1) // sizes.get("dp", 1),
            max_steps=3,
            save_steps=1,
            logging_steps=1,
            learning_rate=0.02,
            adam_epsilon=1e-3,
            optim="adamw_torch",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            report_to=[],
        )
        trainer = make(model, given, train_dataset=ROWS)
        trainer.train(resumed)
        if make is Trainer and rank == 0:
            trainer.save_model("final")
        assert resumed or not logged
        return losses_of(trainer)

    return run(ranks_for(layout), script, deadline=120)[0]


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (llama, "tp2"),
        (qwen_moe, "fsdp2 tp2 ep4"),
        slow(llama, "fsdp2"),
        slow(llama, "fsdp2 tp2"),
        slow(llama, "dp2 fsdp2"),
        slow(llama, "dp2 tp2"),
        slow(llama, "dp2 fsdp2 tp2"),
        slow(qwen_moe, "tp2 ep2"),
        slow(qwen_moe, "fsdp2 ep2"),
        slow(qwen_moe, "fsdp4 ep2"),
        slow(qwen_moe, "dp2 fsdp2 ep2"),
    ],
)
@needs_sharding_at_load
def test_trainer_resumes_the_optimizer_of_a_model_that_was_sharded_as_it_loaded(make, layout):
    seeded(make).save_pretrained("base")
    stock = train(layout, transformers.Trainer, save_strategy="no")
    assert train(layout) == stock
    last = shardkeep.read("run/checkpoint-3")
    for folder in ("final", "run/checkpoint-3"):
        assert_same(weights_in(folder), under("model", last))
    assert train(layout, resumed="run/checkpoint-1", output_dir="again") == stock
    assert_same(shardkeep.read("again/checkpoint-3"), last)
    assert_near(train("", resumed="run/checkpoint-1", output_dir="alone"), stock)


@needs_sharding_at_load
def test_a_rank_saves_alone_while_the_others_have_their_experts_swapped_for_shards():
    seeded(qwen_moe).save_pretrained("base")

    def script(rank):
        model = sharded_at_load("base", "tp2 ep2", tp_plan={})
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            if rank == 0:
                keeper.save().wait()
            model(tokens(0))

    run(2, script)
    assert_same(under("model", shardkeep.read("checkpoints")), seeded(qwen_moe).state_dict())


@needs_sharding_at_load
def test_a_pipeline_of_transformers_own_is_gathered_and_exported_whole():
    tied = seeded(lambda: llama(tie_word_embeddings=True))
    tied.save_pretrained("base")

    def script(rank):
        model = sharded_at_load("base", "pp2")
        with shardkeep.Keeper() as keeper, torch.no_grad():
            keeper.track(model=model)
            if rank == 0:
                keeper.export("model", "out")
                assert_near(keeper.gather("model")(tokens(0)).logits, tied(tokens(0)).logits)
            model(tokens(0))

    run(2, script)
    assert_same(weights_in("out"), tied.state_dict())


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp_size": 2},
        slow({"dp_replicate_size": 2}),
        slow({"dp_shard_size": 2}),
        slow({"cp_size": 2}),
        slow({"dp_replicate_size": 2, "tp_size": 2}),
        slow({"dp_replicate_size": 2, "dp_shard_size": 2}),
        slow({"dp_shard_size": 2, "cp_size": 2}),
        slow({"dp_replicate_size": 2, "dp_shard_size": 2, "cp_size": 2}),
    ],
    ids=str,
)
@needs("accelerate:ParallelismConfig")
def test_accelerator_saves_from_one_rank_and_resumes_under_a_parallelism_config(sizes):
    seeded(llama).save_pretrained("base")
    config = accelerate.ParallelismConfig(**sizes)

    def script(first, make=Accelerator):
        def rank_main(rank):
            pretend_to_have_gpus("fsdp2")
            os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given a GPU's number
            wrapping = {"auto_wrap_policy": "transformer_based_wrap"}
            is_sharded = sizes.keys() & {"dp_shard_size", "cp_size"}
            plugin = (
                FullyShardedDataParallelPlugin(fsdp_version=2, **wrapping) if is_sharded else None
            )
            accelerator = make(parallelism_config=config, fsdp_plugin=plugin)
            model = transformers.AutoModelForCausalLM.from_pretrained("base")
            if "tp_size" in sizes:
                cut_tensors(model, accelerator.torch_device_mesh["tp"], "layers")
                model._tp_size = 2
            optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
            model, optimizer = accelerator.prepare(model, optimizer)
            if first:
                accelerator.load_state("saved")
            for step in range(first, 3):
                accelerator.backward(model(tokens(step), labels=tokens(step)).loss)
                optimizer.step(), optimizer.zero_grad()
                if make is Accelerator and (step, rank) == (0, 0):
                    accelerator.save_state("saved")
                    accelerator.unwrap_model(model).save_pretrained("out")
            return {key: whole(one).detach() for key, one in model.named_parameters()}

        return run(config.total_size, rank_main, deadline=120)[0]

    stock = script(0, accelerate.Accelerator)
    assert_same(script(0), stock)
    assert_same(script(1), stock)
    assert_same(weights_in("out"), under("model", shardkeep.read("saved")))


@pytest.mark.variant
@needs("accelerate:ParallelismConfig")
def test_trainer_resumes_under_a_parallelism_config():
    def train(make, source=None, **options):
        def rank_main(rank):
            config = accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
            trainer = make_trainer("fsdp2", make, max_steps=3, parallelism_config=config, **options)
            trainer.train(source)
            assert trainer.model.lm_head.weight.device_mesh.shape == (2, 2)
            return losses_of(trainer)

        return run(4, rank_main, deadline=120)[0]

    stock = train(transformers.Trainer, save_strategy="no")
    assert train(Trainer) == stock
    assert train(Trainer, "run/checkpoint-1", output_dir="again") == stock


def sequence_parallel(replicas=1):
    handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    return accelerate.ParallelismConfig(dp_replicate_size=replicas, sp_size=2, sp_handler=handler)


def rows_with_positions(count):
    return [one | {"position_ids": torch.arange(6)} for one in ROWS[:count]]


@pytest.mark.parametrize(
    ("kind", "replicas", "accumulation"),
    [("deepspeed 3", 1, 1), slow("deepspeed 2", 2, 1), slow("deepspeed 1", 1, 3)],
)
@needs("accelerate.utils:DeepSpeedSequenceParallelConfig")
def test_trainer_resumes_under_sequence_parallelism(kind, replicas, accumulation):
    def train(make, source=None, **options):
        def rank_main(rank):
            given = arguments(
                kind,
                max_steps=4,
                parallelism_config=sequence_parallel(replicas),
                per_device_train_batch_size=1,
                gradient_accumulation_steps=accumulation,
                remove_unused_columns=False,
                **options,
            )
            rows = rows_with_positions(4 * replicas * accumulation)
            trainer = make(seeded(llama), given, train_dataset=rows)
            trainer.train(source)
            assert not logged
            return losses_of(trainer)

        return run(2 * replicas, rank_main, deadline=120)[0]

    stock = train(transformers.Trainer, save_strategy="no")
    assert train(Trainer) == stock
    for step in (1, 2, 3):
        assert train(Trainer, f"run/checkpoint-{step}", output_dir="again") == stock


@pytest.mark.variant
@needs("accelerate.utils:DeepSpeedSequenceParallelConfig")
def test_accelerator_resumes_within_a_batch_under_sequence_parallelism():
    def script(first):
        def rank_main(rank):
            accelerator = make_accelerator("deepspeed 2", parallelism_config=sequence_parallel())
            model, seen = seeded(llama), []
            loader = torch.utils.data.DataLoader(rows_with_positions(8), shuffle=True)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            if first:
                accelerator.load_state("saved")
            for step, batch in enumerate(loader, first + 1):
                logits = model(batch["input_ids"], position_ids=batch["position_ids"]).logits
                accelerator.backward(logits.square().mean())
                seen.append(logits.sum().item())
                if (step, rank) == (3, 0):
                    accelerator.save_state("saved")
            return seen

        return run(2, rank_main, deadline=120)

    unbroken = script(0)
    assert script(3) == [seen[3:] for seen in unbroken]
