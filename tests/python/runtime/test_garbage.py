"""A tensor in a reference cycle keeps its memory until the collector runs, many steps later."""

import gc

import pytest
import torch

import shardkeep
from frameworks import make_accelerator, tiny_gpt
from ranks import run
from sharded import config_for
from training import Job, seeded


def tensors_left_to_the_collector(action):
    action()  # the first time imports modules and fills caches
    gc.collect()
    gc.disable()
    action()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    shapes = [list(one.shape) for one in gc.garbage if issubclass(type(one), torch.Tensor)]
    gc.garbage.clear()
    gc.enable()
    return shapes


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_a_step_of_our_strategies_frees_its_activations(strategy):
    def script(_):
        with shardkeep.Keeper(config_for(strategy)) as keeper:
            model = seeded(tiny_gpt)
            keeper.shard(model, [type(model.transformer.h[0])], compute=torch.bfloat16)
            optimizer = torch.optim.AdamW(model.parameters())
            keeper.track(model=model, optimizer=optimizer)

            def step():
                tokens = torch.arange(8).unsqueeze(0)
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

            return tensors_left_to_the_collector(step)

    assert run(2, script) == [[], []]


def test_the_calls_of_a_keeper_free_their_copies():
    def script(_):
        job = Job("full_shard")
        with job.keeper() as keeper:
            calls = {
                "step": job.step,
                "save": lambda: keeper.save().wait(),
                "load": keeper.load,
                "state_dict": lambda: keeper.state_dict("optimizer"),
                "gather": lambda: keeper.gather("model"),
                "export": lambda: keeper.export("model", "exported"),
            }
            left = {name: tensors_left_to_the_collector(call) for name, call in calls.items()}
        return {name: shapes for name, shapes in left.items() if shapes}

    assert run(2, script) == [{}, {}]


@pytest.mark.parametrize(("engine", "precision"), [("fsdp2", "bf16"), ("deepspeed 3", "no")])
def test_sampling_and_saving_on_the_main_process_free_their_copies(engine, precision):
    def script(rank):
        accelerator = make_accelerator(engine, units=("GPT2Block",), mixed_precision=precision)
        model = seeded(tiny_gpt)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        tokens = torch.arange(8).unsqueeze(0)

        def step():
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()

        def step_and_sample():
            step()
            if rank == 0:
                with torch.no_grad():
                    accelerator.unwrap_model(model)(tokens)
                accelerator.get_state_dict(model)
                accelerator.save_state("saved")
            step()

        return tensors_left_to_the_collector(step_and_sample)

    assert run(2, script) == [[], []]
