"""One run that goes round tensor, expert and pipeline parallelism, beside its unsharded twin."""

import pytest
import torch
import transformers

import shardkeep
from layouts import Parallel, llama, qwen_moe, ranks_for, tokens
from ranks import cli, logged, manifest_of, run
from training import assert_near, assert_same, seeded, under

RINGS = {
    llama: ["", "fsdp2 tp2", "pp2 fsdp2", "pp2 tp2 fsdp2", ""],
    qwen_moe: ["", "fsdp2 tp2", "fsdp4 ep2", "pp2 fsdp2", "pp2 tp2 fsdp2", ""],
}


def hop(make, layout, saver):
    """Loads the last checkpoint and makes a step, which one rank saves as the others go on."""

    def script(rank):
        job = Parallel(make, layout, "other")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=job.model, optimizer=job.optimizer)
            step = keeper.load()
            loaded = job.whole_state() if step else None
            job.step(step)
            stepped = job.whole_state()
            if rank == saver:
                keeper.save().wait()
                assert_same(keeper.state_dict("model"), under("model", stepped))
                keeper.export("model", f"export-{keeper.step}")
                copy = keeper.gather("model")
                assert type(copy) is type(seeded(make))
                stepped["logits"] = copy(tokens(0)).logits.detach()
            job.step(step + 1)
        assert not [one for one in logged if "keep the world size" not in one]
        return loaded, stepped

    return run(ranks_for(layout), script, deadline=150)[saver]


@pytest.mark.parametrize("make", list(RINGS))
def test_weights_and_moments_go_round_the_ring_bit_for_bit(make):
    seeded(make, 2).save_pretrained("other")
    twin, before = Parallel(make, "", None), None
    for step, layout in enumerate(RINGS[make], 1):
        loaded, stepped = hop(make, layout, saver=ranks_for(layout) - 1 if step % 2 else 0)
        logits, checkpoint = stepped.pop("logits"), f"checkpoints/checkpoint-{step}"
        if before:
            assert_same(loaded, before)
        before = shardkeep.read(checkpoint)
        assert_same(before, stepped)
        # Each replica is written once.
        files = [one for one in manifest_of(checkpoint)["files"] if "rank" not in one]
        stored = sum(bytes_of_tensors(f"{checkpoint}/{one['name']}") for one in files)
        assert stored == sum(one.nbytes for one in before.values())

        twin.step(step - 1)
        assert_near(under("model", before), twin.model.state_dict())
        assert_near(logits, twin.model(tokens(0)).logits)
        assert cli("export", checkpoint, f"offline-{step}").returncode == 0
        for folder in (f"export-{step}", f"offline-{step}"):
            exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
            assert_same(exported.state_dict(), under("model", before))


def bytes_of_tensors(path):
    with open(path, "rb") as file:
        header = int.from_bytes(file.read(8), "little")
        return len(file.read()) - header


def test_a_stage_saves_its_weights_before_any_step():
    def script(rank):
        job = Parallel(llama, "pp2", None)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=job.model, optimizer=job.optimizer)
            if rank == 1:
                keeper.save().wait()
            job.step(0)

    run(2, script)
    with torch.no_grad():
        assert_same(under("model", shardkeep.read("checkpoints")), seeded(llama, 1).state_dict())
