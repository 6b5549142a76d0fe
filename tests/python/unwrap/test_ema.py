"""The stand-in for diffusers' EMAModel."""

import diffusers
import pytest
import torch
from diffusers.training_utils import EMAModel as StockEMAModel
from safetensors.torch import load_file

import shardkeep
from engines import Wide
from frameworks import (
    TYPES,
    UNET_UNITS,
    Script,
    denoising_loss,
    tiny_unet,
    twin,
)
from ranks import Signal, dawdle, error_of, logged, run
from shardkeep.diffusers import EMAModel
from training import assert_near, assert_same, seeded, under
from variants import leaving_to_soak

X = torch.linspace(-1, 1, 10).view(2, 5)


def stock_average(steps, make=Wide, **options):
    script = Script(None, make, **options)
    average = StockEMAModel(script.model.parameters(), decay=0.5, min_decay=0.5)
    for _ in range(steps):
        script.step()
        average.step(script.model.parameters())
    average.copy_to(script.model.parameters())
    return script.model.eval()


@pytest.mark.parametrize(
    "kind", leaving_to_soak([*TYPES, "fsdp1 full_shard flat"], "fsdp1 shard_grad_op", "deepspeed 2")
)
def test_the_ema_of_diffusers_examples_is_sampled_saved_and_resumed(kind):
    def make(seed):
        model_cls, start = diffusers.UNet2DConditionModel, seeded(tiny_unet, seed)
        ema = EMAModel(start.parameters(), 0.5, 0.5, model_cls=model_cls, model_config=start.config)
        script = Script(kind, tiny_unet, denoising_loss, seed, units=UNET_UNITS)

        def save_hook(models, weights, folder):
            if script.accelerator.is_main_process:
                ema.save_pretrained(f"{folder}/ema")

        def load_hook(models, folder):
            ema.load_state_dict(EMAModel.from_pretrained(f"{folder}/ema", model_cls).state_dict())

        script.accelerator.register_save_state_pre_hook(save_hook)
        script.accelerator.register_load_state_pre_hook(load_hook)
        return script, ema

    def go_on(script, ema, steps):
        for _ in range(steps):
            script.step()
            dawdle() if script.accelerator.process_index == 1 else None
            ema.step(script.model.parameters())
            if script.accelerator.is_main_process:
                script.accelerator.save_state(f"step-{script.steps}")
                ema.store(script.model.parameters())
                ema.copy_to(script.model.parameters())
                script.unwrapped().save_pretrained("sampled")
                ema.restore(script.model.parameters())
        assert logged == []
        return ema.state_dict()["shadow_params"], script.unwrapped().state_dict()

    def resumed(rank):
        script, ema = make(1)
        script.accelerator.load_state("step-2")
        script.steps = 2
        return go_on(script, ema, 1)

    shadows, weights = run(2, lambda rank: go_on(*make(0), 3))[0]
    expected = stock_average(3, tiny_unet, loss=denoising_loss)
    assert_near(shadows, list(expected.parameters()))
    assert_near(weights, twin(3, tiny_unet, denoising_loss).state_dict())
    for folder in ("step-3/ema", "sampled"):
        assert_near(
            load_file(f"{folder}/diffusion_pytorch_model.safetensors"), expected.state_dict()
        )
    assert not any("ema" in name for name in shardkeep.read("step-3"))
    assert_same(dict(enumerate(run(2, resumed)[1][0])), dict(enumerate(shadows)))


@pytest.mark.parametrize("kind", ["fsdp1 full_shard flat", "fsdp2", "deepspeed 3"])
def test_a_registered_ema_resumes_on_another_layout_and_all_ranks_can_evaluate_with_it(kind):
    sampled = Signal()

    def make(kind, seed):
        script = Script(kind, seed=seed)
        ema = EMAModel(script.model.parameters(), decay=0.5, min_decay=0.5)
        script.accelerator.register_for_checkpointing(ema)
        return script, ema

    def train(script, ema, steps):
        for _ in range(steps):
            script.step()
            ema.step(script.model.parameters())

    def first(rank):
        script, ema = make("deepspeed 3" if kind == "fsdp2" else "ddp", 0)
        train(script, ema, 2)
        script.accelerator.save_state("out")

    def second(rank):
        script, ema = make(kind, 1)
        script.accelerator.load_state("out")
        script.steps = 2
        train(script, ema, 1)
        assert sum(shadow.numel() for shadow in ema.shadow_params) < 70
        ema.store(script.model.parameters())
        ema.copy_to(script.model.parameters())
        with torch.no_grad():
            outputs = [script.model(X)]
            if rank == 0:
                sampled.wait()
                dawdle()
                outputs.append(script.unwrapped()(X))
            sampled.set()
        ema.restore(script.model.parameters())
        train(script, ema, 1)
        script.accelerator.save_state("out")
        return outputs

    run(2, first)
    assert_near(run(3, second)[0], [stock_average(3)(X)] * 2)
    saved = shardkeep.read("out")
    assert_near(under("model", saved), twin(4).state_dict())
    assert_near(
        list(under("custom/shadow_params", saved).values()), list(stock_average(4).parameters())
    )


def test_the_stock_ema_fails_on_shards_and_ours_names_a_wrong_pairing():
    def rank_main(rank):
        script = Script("fsdp1 full_shard")
        with pytest.raises(RuntimeError, match="size"):
            StockEMAModel(Wide().parameters()).step(script.model.parameters())
        backwards = EMAModel(reversed(list(Wide().parameters())))
        assert "in the place of first.weight" in error_of(backwards.step, script.model.parameters())

    run(2, rank_main)
