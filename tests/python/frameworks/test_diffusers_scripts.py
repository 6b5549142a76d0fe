"""What diffusers' DreamBooth and LoRA scripts do that stock Accelerate does not survive."""

import itertools
import os
import shlex
import shutil

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers

import shardkeep
from engines import with_lora
from frameworks import UNET_UNITS, Script, adam, make_accelerator, own_share, tiny_unet
from layouts import whole
from ranks import Signal, cli, error_of, names_in, run
from shardkeep.diffusers import EMAModel
from trainers import make_trainer
from training import assert_near, assert_same, seeded, under


def save_encoder():
    sizes = {"hidden_size": 6, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(vocab_size=9, num_attention_heads=2, **sizes)
    seeded(lambda: transformers.CLIPTextModel(config)).save_pretrained("encoder")


class DreamBooth:
    def __init__(self, kind, trained="encoder", seed=0):
        """It trains the "unet", the "encoder" too, or only an "adapter"."""
        trains_encoder = trained == "encoder"
        options = {"units": UNET_UNITS, "gradient_accumulation_steps": 2}
        self.accelerator = accelerator = make_accelerator(kind, **options)
        self.unet = seeded(tiny_unet, 0 if trained == "adapter" else seed)
        if trained == "adapter":
            lora = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
            seeded(lambda: self.unet.requires_grad_(False).add_adapter(lora), seed)
        self.encoder = transformers.CLIPTextModel.from_pretrained("encoder")
        self.encoder.requires_grad_(trains_encoder)
        optimizer = adam(itertools.chain(self.unet.parameters(), self.encoder.parameters()))
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        self.models = [self.unet, self.encoder] if trains_encoder else [self.unet]
        # DDP takes no module without weights.
        loss = torch.nn.functional.mse_loss if kind == "ddp" else torch.nn.MSELoss()
        *self.models, self.optimizer, self.scheduler, self.loss = accelerator.prepare(
            *self.models, optimizer, scheduler, loss
        )
        self.unet, self.encoder = [*self.models, self.encoder][:2]
        accelerator.register_save_state_pre_hook(self.on_save)
        self.ema = EMAModel(self.unet.parameters())
        accelerator.register_for_checkpointing(self.ema)

    def on_save(self, models, weights, folder):
        for model in models[: len(self.models)] if self.accelerator.is_main_process else ():
            is_unet = isinstance(model, type(self.accelerator.unwrap_model(self.unet)))
            model.save_pretrained(os.path.join(folder, "unet" if is_unet else "text_encoder"))
        weights.clear()

    def train(self, first, last):
        for batch in range(2 * first, 2 * last):
            generator = torch.Generator().manual_seed(batch)
            noise = own_share(torch.randn(6, 4, 4, 4, generator=generator))
            tokens = own_share(torch.randint(9, (6, 3), generator=generator))
            with self.accelerator.accumulate(*self.models):
                hidden = self.encoder(tokens, output_hidden_states=True)
                hidden = hidden.last_hidden_state + hidden.hidden_states[-2]
                predicted = self.unet(noise, batch, hidden).sample
                self.accelerator.backward(self.loss(predicted, noise))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            if self.accelerator.sync_gradients:
                self.ema.step(self.unet.parameters())
        if self.accelerator.is_main_process:
            self.accelerator.save_state(f"{self.accelerator.distributed_type.name}-{last}")
        self.accelerator.wait_for_everyone()


IN_CI = [("fsdp2", "encoder"), ("deepspeed 3", "encoder"), ("deepspeed 3", "unet")]
# The table of docs/guides/diffusers.md.
KINDS = ["ddp", "fsdp1 full_shard", "fsdp2", "deepspeed 1", "deepspeed 2", "deepspeed 3"]


@pytest.mark.parametrize(
    ("kind", "trained"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.variant)
        for case in itertools.product(KINDS, ["unet", "adapter", "encoder"])
    ],
)
def test_a_script_with_a_text_encoder_goes_on_from_one_process_as_that_would(kind, trained):
    def alone(rank):
        script = DreamBooth("local", trained)
        script.train(0, 1)
        script.train(1, 2)

    def resumed(rank):
        script = DreamBooth(kind, trained, seed=1)
        script.accelerator.load_state("NO-1")
        script.train(1, 2)
        return f"{script.accelerator.distributed_type.name}-2"

    save_encoder()
    run(1, alone)
    folder = run(2, resumed)[0]
    assert folder in ("MULTI_CPU-2", "FSDP-2", "DEEPSPEED-2")
    saved = shardkeep.read(folder)
    assert_near(saved, shardkeep.read("NO-2"))
    if trained == "adapter":
        return
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder, subfolder="unet")
    assert_same(unet.state_dict(), under("model", saved))
    if trained == "encoder":
        encoder = transformers.CLIPTextModel.from_pretrained(folder, subfolder="text_encoder")
        assert_same(encoder.state_dict(), under("model_1", saved))


def test_a_rank_may_remove_the_checkpoint_that_another_is_removing():
    listed, removed = Signal(), Signal()

    def rank_main(rank):
        def unlink_late(*args, unlink=os.unlink, **kwargs):
            listed.set()
            removed.wait()
            unlink(*args, **kwargs)

        script = Script("ddp")
        script.accelerator.save_state("run/checkpoint-1")
        if rank == 0:
            listed.wait()
        else:
            os.unlink = unlink_late
        shutil.rmtree("run/checkpoint-1")
        removed.set()
        with pytest.raises(FileNotFoundError):
            shutil.rmtree("run/something-else")

    run(2, rank_main)
    assert names_in("run") == []


@pytest.mark.parametrize("kind", ["fsdp1 full_shard", "fsdp2", "deepspeed 3"])
def test_a_cast_of_the_prepared_model_is_one_ranks_own_or_else_reaches_the_shards(kind):
    def rank_main(rank):
        script = Script(kind, with_lora, units=())
        script.step()
        expected = script.accelerator.get_state_dict(script.model)
        if rank == 0:
            assert script.model.to(torch.float32).to(torch.float64) is script.model
            assert_same(
                script.unwrapped().state_dict(), {k: t.double() for k, t in expected.items()}
            )
        script.accelerator.wait_for_everyone()
        script.step()
        if kind == "fsdp2":
            script.model.double()
        return {one.dtype for one in script.accelerator.keeper.state_dict("model").values()}

    assert run(2, rank_main) == [{torch.float64 if kind == "fsdp2" else torch.float32}] * 2


def test_a_stock_checkpoint_of_another_engine_is_refused_with_a_command_that_works():
    def stock(rank):
        script = Script("deepspeed 2", make=accelerate.Accelerator)
        script.step()
        script.accelerator.save_state("my run/checkpoint-1")
        return script.train(2)[1]

    def resumed(rank):
        script = Script("fsdp2", seed=1)
        script.accelerator.load_state("my run/imported/checkpoint-1")
        script.steps = 1
        return script.train(2)[1]

    expected = run(2, stock)
    errors = run(
        2, lambda rank: error_of(Script("ddp").accelerator.load_state, "my run/checkpoint-1")
    )
    assert "under DeepSpeed, and this job runs DDP" in errors[0]
    assert cli(*shlex.split(errors[0].rpartition(": shardkeep ")[2])).returncode == 0
    assert run(2, resumed) == pytest.approx(expected, rel=1e-4)


@pytest.mark.variant
def test_deepspeeds_own_refusal_of_other_ranks_has_the_command_too():
    def stock(rank):
        script = Script("deepspeed 2", make=accelerate.Accelerator)
        script.step()
        script.accelerator.save_state("saved")

    run(2, stock)
    errors = run(3, lambda rank: error_of(Script("deepspeed 2").accelerator.load_state, "saved"))
    assert errors[0].endswith("shardkeep import saved imported/saved")


def test_a_trainer_too_names_the_command():
    run(1, lambda rank: make_trainer("local", transformers.Trainer, max_steps=1).train())
    errors = run(2, lambda rank: error_of(make_trainer("fsdp2").train, True))
    assert errors[0].endswith("shardkeep import run/checkpoint-1 run/imported/checkpoint-1")


@pytest.mark.parametrize("models", [1, 2])
def test_a_list_of_parameters_from_before_prepare_is_clipped_under_fsdp2(models):
    def norms(kind):
        def rank_main(rank):
            accelerator = make_accelerator(kind)
            layers = seeded(
                lambda: [torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(models)]
            )
            trained = [layer[0].weight for layer in layers]
            *layers, _ = accelerator.prepare(*layers, torch.optim.SGD(trained, 1.0))
            accelerator.backward(torch.nn.Sequential(*layers)(torch.ones(1, 4)).sum())
            return [float(whole(accelerator.clip_grad_norm_(trained, 0.01))) for _ in range(2)]

        return run(2, rank_main)[0]

    first, second = norms("ddp")
    assert first > 1
    assert norms("fsdp2") == pytest.approx([first, second], rel=1e-4)


def test_a_t5_encoder_trains_beside_the_unet_under_fsdp2():
    def script(kind):
        def rank_main(rank):
            sizes = {"vocab_size": 9, "d_model": 6, "d_kv": 3, "d_ff": 8, "num_heads": 2}
            config = transformers.T5Config(**sizes, num_layers=1, dropout_rate=0.0)
            models = seeded(tiny_unet), seeded(lambda: transformers.T5EncoderModel(config))
            optimizer = adam(itertools.chain(*(one.parameters() for one in models)))
            accelerator = make_accelerator(kind, units=UNET_UNITS)
            unet, encoder, optimizer = accelerator.prepare(*models, optimizer)
            hidden = encoder(torch.arange(3)[None]).last_hidden_state
            accelerator.backward(unet(torch.ones(1, 4, 4, 4), 0, hidden).sample.square().mean())
            optimizer.step()
            return accelerator.get_state_dict(encoder)

        return rank_main

    assert_near(run(2, script("fsdp2"))[0], run(1, script("local"))[0])
