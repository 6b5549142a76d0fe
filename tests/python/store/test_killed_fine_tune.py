"""The main job: a fine-tune under FSDP2 in which rank 0 alone saves at every step, and samples."""

import fcntl
import functools
import json
import os
import signal
import time
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
import stand_in
from frameworks import tiny_gpt
from native import needs_stand_in
from ranks import launch, logged, names_in, run, wait_until
from training import seeded

STEPS, FATAL_STEP, SAMPLE_EVERY, RANKS = 8, 5, 3, 2
DEADLINE = 600


def load_tiny_gpt():
    tokens = torch.randint(1, 23, [400], generator=torch.Generator().manual_seed(0))
    return seeded(functools.partial(tiny_gpt, dropout=0.1)), tokens.unfold(0, 8, 8), 0.02


def load_distilgpt2():
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["types"], verbose=False)
    samples = torch.tensor(tokens.input_ids).unfold(0, 32, 32)
    return transformers.AutoModelForCausalLM.from_pretrained(name), samples, 5e-5


def fine_tune(model, samples, rate, folder, before_step=lambda step: None):
    """Appends each step's loss and sample to this rank's log, which outlasts a kill."""
    rank = dist.get_rank()
    assert model.config.resid_pdrop > 0
    model.train().transformer.wpe.requires_grad_(False)  # for die_within_the_next_save
    mesh = init_device_mesh("cpu", (RANKS,))
    for unit in (*model.transformer.h, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS)
    torch.manual_seed(rank)
    with shardkeep.Keeper({"checkpoint": {"dir": folder, "keep": 2}}) as keeper:
        keeper.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in range(keeper.load() + 1, STEPS + 1):
            tokens = samples[2 * ((step - 1) * RANKS + rank) :][:2]
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            before_step(step)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            text = None
            if step % SAMPLE_EVERY == 0:
                text = sample(keeper.gather("model"), tokens[:1, :4]) if rank == 0 else None
                keeper.mark()  # since the RNG state has moved after the step
            with open(f"{folder}-{rank}.log", "a") as log:
                print(json.dumps([step, loss.item(), text]), file=log)
            if rank == 0:
                keeper.save()
    assert not [message for message in logged if "may not be exact" in message]


def sample(model, prompt):
    """It draws from the random stream that the dropout draws from."""
    options = {"do_sample": True, "min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0}
    return model.eval().generate(prompt, **options)[0].tolist()


def die_within_the_next_save(step):
    """Once rank 1 has written a file, it opens its last frozen one to link it. That breaks this
    lease, and the kernel kills both ranks, so that neither can tidy up."""
    if step != FATAL_STEP:
        return
    leader = [os.getpid()]
    os.setpgid(0, 0)
    dist.broadcast_object_list(leader, src=0)
    os.setpgid(0, leader[0])
    if dist.get_rank() == 1:
        last = Path(f"broken/checkpoint-{step - 1}")
        wait_until(last.exists, DEADLINE)
        lease = os.open(next(last.glob("*-00001-frozen0.safetensors")), os.O_RDONLY)
        fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(lease, fcntl.F_SETOWN, -leader[0])


def log_of(folder, rank):
    return [json.loads(line) for line in Path(f"{folder}-{rank}.log").read_text().splitlines()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("stand-in", marks=needs_stand_in)])
@pytest.mark.parametrize(
    "load",
    [
        load_tiny_gpt,
        pytest.param(load_distilgpt2, marks=[pytest.mark.hub, pytest.mark.timeout(3 * DEADLINE)]),
    ],
    ids=["tiny", "distilgpt2"],
)
def test_a_fine_tune_that_is_killed_within_a_save_resumes_to_the_same_losses(load, device):
    place = stand_in.gpus(patience=DEADLINE) if device == "stand-in" else None
    job, began = load(), time.monotonic()

    def script(folder, *before_step):
        def rank_main(_):
            fine_tune(*job, folder, *before_step)
            assert not place or stand_in.counts().downloads

        return rank_main

    run(RANKS, script("unbroken"), DEADLINE, place=place)
    seconds = time.monotonic() - began

    killed = script("broken", die_within_the_next_save)
    outcomes = launch(RANKS, killed, stop_at_error=True, patience=DEADLINE, place=place)
    assert [(one.exit_code, one.error) for one in outcomes] == [(-signal.SIGKILL, None)] * RANKS
    whole = [name for name in names_in("broken") if name.startswith("checkpoint-")]
    assert whole[-1] == f"checkpoint-{FATAL_STEP - 1}"
    folders = [file.parent for file in Path("broken").rglob("*-00001-data0.safetensors")]
    assert not all((one / "shardkeep.json").exists() for one in folders), "no save was under way"
    before = [log_of("broken", rank) for rank in range(RANKS)]

    run(RANKS, script("broken"), DEADLINE, place=place)
    for rank in range(RANKS):
        unbroken = log_of("unbroken", rank)
        assert log_of("broken", rank) == [
            *unbroken[: len(before[rank])],
            *unbroken[FATAL_STEP - 1 :],
        ]
    print(f"\nunbroken in {seconds:.0f} s, all in {time.monotonic() - began:.0f} s")
    print("rank 0's losses:", *(f"{loss:.4f}" for _, loss, _ in log_of("unbroken", 0)))
