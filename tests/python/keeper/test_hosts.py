"""Ranks on several hosts, which are network namespaces, each with a disk of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep
from frameworks import Script, load_under_saves, numbered
from ranks import Signal, cli, error_of, launch, logged, names_in, peak_growth, run, wait_until
from sandbox import Hosts, command, sandboxed
from trainers import losses_of, make_trainer
from training import Job, Lora, assert_near, assert_same, stitch, twin

CONFIG = {"checkpoint": {"dir": "disk/run"}}


def train_and_save(rank):
    job = Job("full_shard")
    with job.keeper(CONFIG) as keeper:
        job.steps = keeper.load()
        job.train(2)
        if rank == 1:
            keeper.save().wait()
    return job.held()


def resume(rank):
    job = Job("full_shard", seed=1)
    with job.keeper(CONFIG) as keeper:
        return keeper.load(), job.held(), logged


@pytest.mark.parametrize("share_disk", [False, True])
def test_a_job_saves_and_resumes_on_other_hosts(share_disk):
    def story():
        hosts = Hosts(3, share_disk)
        saved = stitch(run(3, train_and_save, place=hosts.placing(0, 1, 1)))
        steps, held, logs = zip(*run(3, resume, place=hosts.placing(0, 0, 2)), strict=True)
        assert (steps, logs) == ((2, 2, 2), ([], [], []))
        assert_same(stitch(held), saved)

    sandboxed(story)
    assert_near(shardkeep.read("disk/run" if share_disk else "disk0/run"), twin(2))
    assert not list(Path("disk1").rglob("*.safetensors"))


def test_the_newest_checkpoint_is_found_on_whichever_host_has_it():
    def story():
        hosts = Hosts(2)
        for order in [(0, 1), (1, 0), (0, 1)]:
            saved = stitch(run(2, train_and_save, place=hosts.placing(*order)))
        steps, held, logs = zip(*run(2, resume, place=hosts.placing(1, 0)), strict=True)
        assert steps == (6, 6)
        assert "checkpoint-6, and reads it through rank 1" in logs[0][0]
        assert_same(stitch(held), saved)

    sandboxed(story)
    assert names_in("disk0/run") == ["checkpoint-2", "checkpoint-6"]
    assert names_in("disk1/run") == ["checkpoint-4"]
    assert_near(shardkeep.read("disk0/run"), twin(6))


@pytest.mark.parametrize("damaged", [0, 1])
def test_each_hosts_copy_is_verified_and_a_whole_one_stands_in(damaged):
    def story():
        hosts = Hosts(2)
        saved = stitch(run(2, train_and_save, place=hosts.placing(0, 1)))
        shutil.copytree("disk0/run", "disk1/run")
        for path in Path(f"disk{damaged}").rglob(f"*-{damaged:05}-data0.safetensors"):
            path.write_bytes(path.read_bytes()[:-1] + b"!")
        _, held, logs = zip(*run(2, resume, place=hosts.placing(0, 1)), strict=True)
        assert f"rank {damaged}'s copy of" in logs[damaged][0]
        assert_same(stitch(held), saved)

    sandboxed(story)


def test_a_relative_path_means_what_it_does_on_the_first_host():
    def script(rank):
        os.chdir(f"disk{rank}")
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            path = keeper.save("out").wait()
            job.step()
            return path, keeper.load("out")

    results = sandboxed(lambda: run(2, script, place=Hosts(2, share_disk=True).placing(0, 1)))
    assert results == [(Path("disk0/out").resolve(), 1)] * 2
    assert names_in("disk1") == []


def test_streaming_links_what_is_unchanged_and_needs_little_memory():
    def script(rank):
        job = Job("full_shard", Lora)
        big = fully_shard(nn.Linear(4096, 8192).requires_grad_(False))  # 128 MiB
        with job.keeper({"checkpoint": {"dir": "disk/run", "pool_mib": 4}}, big=big) as keeper:
            job.step()
            before = big.weight.to_local().sum()
            growth = [peak_growth(lambda: keeper.save().wait())]
            job.step()
            keeper.save().wait()
            big.weight.to_local().data.zero_()
            growth.append(peak_growth(keeper.load))
            assert big.weight.to_local().sum() == before
        return growth

    for growth in sandboxed(lambda: run(2, script, place=Hosts(2).placing(0, 1))):
        assert max(growth) < 40
    frozen = list(Path("disk0/run/checkpoint-2").glob("*-00001-frozen*"))
    assert [path.stat().st_nlink for path in frozen] == [2]


def test_a_partition_in_the_middle_of_a_save_costs_only_that_save():
    failed, healed = [Signal(), Signal()], Signal()

    def script(rank):
        job = Job("full_shard")
        ballast = fully_shard(nn.Linear(2048, 2048))
        with job.keeper(CONFIG) as keeper:
            job.step()
            keeper.save().wait()
            job.step()
            keeper.track(ballast=ballast)
            message = error_of(lambda: keeper.save().wait())
            failed[rank].set()
            healed.wait()
            # Rank 1 is back once TCP's next attempt gets through.
            wait_until(lambda: rank == 1 or "lost" not in cli("status", "disk/run").stdout)
            job.step()
            if rank == 0:
                keeper.save().wait()
            # Rank 1 may not have heard from rank 0 yet, and would then close without waiting.
            dist.barrier()
        return message

    def story():
        hosts = Hosts(2)
        hosts.throttle(1, megabits=40)

        def cut():
            wait_until(is_half_sent)
            with hosts.cut_off(1):
                for one in failed:
                    one.wait()
                wait_until(lambda: "lost" in cli("status", "disk0/run").stdout)
                hosts.on(1, "tc qdisc del dev eth0 root")
                survivors.extend(names_in("disk0/run"))
            healed.set()

        survivors = []
        threading.Thread(target=cut, daemon=True).start()
        return run(2, script, place=hosts.placing(0, 1)), survivors

    def is_half_sent():
        with contextlib.suppress(OSError):
            files = Path("disk0/run").glob("_shardkeep*/*-00001-data0*")
            return any(path.stat().st_size > 1 << 20 for path in files)

    (first, second), survivors = sandboxed(story)
    assert re.match("checkpoint-2 was not saved: rank 1 stopped answering [89] s ago", first)
    assert re.match("checkpoint-2 was not saved: rank 0 stopped answering [89] s ago", second)
    assert survivors == ["checkpoint-1"]
    assert names_in("disk0/run") == ["checkpoint-1", "checkpoint-3"]
    assert cli("verify", "--all", "disk0/run").returncode == 0


def test_a_host_that_outlives_rank_0s_says_so():
    def script(rank):
        with Job("local").keeper(CONFIG):
            dist.barrier()
            if rank < 2:
                os.kill(os.getpid(), signal.SIGKILL)
            wait_until(lambda: logged)

    outcomes = sandboxed(lambda: launch(3, script, place=Hosts(2).placing(0, 0, 1)))
    assert "rank 0 stopped answering" in outcomes[2].logs[0]


def listening():
    """The TCP addresses that this rank's host listens on."""
    return {line.split()[3] for line in command("ss -Hltn").splitlines()}


def opened_by_a_keeper(config=None):
    before = listening()
    dist.barrier()
    with Job("ddp").keeper(config):
        return listening() - before


def test_on_one_host_nothing_listens_on_the_network():
    place = lambda: Hosts(1).placing(0, 0)  # noqa: E731
    assert (
        sandboxed(lambda: run(2, lambda rank: opened_by_a_keeper(), place=place())) == [set()] * 2
    )


@pytest.mark.parametrize(
    ("config", "variables", "address"),
    [
        ({}, {}, "10.9.0.1:"),
        ({}, {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "^eth"}, "10.8.0.1:"),
        ({"interface": "fast0", "port": 4321}, {}, "10.8.0.1:4321"),
        ({"interface": "fd00::1"}, {}, "[fd00::1]:"),
    ],
)
def test_rank_0_alone_listens_and_on_the_chosen_interface(config, variables, address):
    def script(rank):
        os.environ.update(variables)
        return opened_by_a_keeper({"control": config})

    def story():
        hosts = Hosts(2)
        hosts.on(0, "ip link add fast0 up type veth peer fast0 netns host1")
        hosts.on(1, "ip link set fast0 up")
        for host in (0, 1):
            hosts.on(host, f"ip address add 10.8.0.{host + 1}/24 dev fast0")
            hosts.on(host, f"ip address add fd00::{host + 1}/64 dev fast0 nodad")
        return run(2, script, place=hosts.placing(0, 1))

    (first,), second = sandboxed(story)
    assert first.startswith(address)
    assert second == set()


def test_an_interface_that_is_not_there_is_named_on_all_ranks():
    def script(rank):
        return error_of(shardkeep.Keeper, {"control": {"interface": "ib0"}})

    for message in sandboxed(lambda: run(2, script, place=Hosts(2).placing(0, 1))):
        assert "control.interface is 'ib0', but the host has lo (127.0.0.1), eth0 (10.9" in message


def test_no_state_crosses_the_network_in_the_clear():
    secret = b"a weight that nobody should see. "

    def script(rank):
        dist.barrier()
        own = torch.frombuffer(bytearray(secret * 999), dtype=torch.uint8)
        box = nn.Module()
        box.register_buffer("own", own)
        with shardkeep.Keeper(CONFIG) as keeper:
            keeper.track(own=shardkeep.per_rank(box))
            keeper.save().wait()
        dist.send(own.flip(0), 0) if rank else dist.recv(own, 1)

    def story():
        hosts, packets = Hosts(2), []
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        tap.bind(("port1", 0))

        def listen():
            while True:
                packets.append(tap.recv(1 << 17))

        threading.Thread(target=listen, daemon=True).start()
        run(2, script, place=hosts.placing(0, 1))
        # Gloo's message comes last, and shows that the tap works.
        wait_until(lambda: secret[::-1] in b"".join(packets))
        return b"".join(packets)

    assert secret not in sandboxed(story)
    assert secret in shardkeep.read("disk0/run", rank=1)["own/own"].numpy().tobytes()


def test_accelerate_takes_the_files_of_hooks_to_and_from_other_hosts():
    def script(rank, saves):
        script = Script("fsdp2", seed=int(not saves), **numbered())
        accelerator, read = script.accelerator, []
        accelerator.project_configuration.set_directories("disk/run")

        def on_save(models, weights, folder):
            Path(folder, "of", str(rank)).parent.mkdir(exist_ok=True)
            Path(folder, "of", str(rank)).write_text(f"rank {rank}")
            Path(folder, "same").write_text("same")

        accelerator.register_save_state_pre_hook(on_save)
        accelerator.register_load_state_pre_hook(
            lambda _, folder: read.extend(sorted(p.read_text() for p in Path(folder).glob("of/*")))
        )
        if saves:
            with pytest.raises(FileNotFoundError):
                accelerator.load_state()
            script.train(2)
            accelerator.save_state()
        else:
            accelerator.load_state()
            script.steps = 2
        return script.train(2), read

    def story():
        place = Hosts(2).placing(0, 1, 1)
        return [run(3, lambda rank: script(rank, saves), place=place) for saves in (True, False)]  # noqa: B023

    unbroken, resumed = sandboxed(story)
    assert [losses for losses, _ in resumed] == [losses for losses, _ in unbroken]
    assert [read for _, read in resumed] == [["rank 0", "rank 1", "rank 2"]] * 3
    assert cli("verify", "disk0/run/checkpoints").returncode == 0
    assert names_in("disk1/tmp") == []


def test_hooks_on_another_host_are_run_again_if_their_checkpoint_is_saved_over():
    def story():
        return run(2, lambda rank: load_under_saves("disk"), place=Hosts(2).placing(0, 1))

    assert sandboxed(story) == [(["1", "2"], 2)] * 2


def test_trainer_resumes_with_no_shared_disk():
    def script(rank, resume):
        trainer = make_trainer("fsdp2", output_dir="disk/run", seed=int(resume), save_steps=2)
        transformers.set_seed(0)
        trainer.train(resume_from_checkpoint=resume)
        return losses_of(trainer)

    def story():
        place = Hosts(2).placing(0, 1)
        unbroken = run(2, lambda rank: script(rank, False), place=place)
        shutil.rmtree("disk0/run/checkpoint-3")
        assert run(2, lambda rank: script(rank, True), place=place) == unbroken

    sandboxed(story)
    state = json.loads(Path("disk0/run/checkpoint-3/trainer_state.json").read_text())
    assert state["global_step"] == 3
    assert not list(Path("disk1").rglob("*.safetensors"))


def test_keepers_share_a_fixed_port_with_each_other_and_with_workers_that_have_inherited_it():
    config = {"control": {"port": 29999, "timeout": 10}}

    def script(rank):
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
        job = Job("ddp")
        with job.keeper(config):
            list(loader)
        keepers = [job.keeper(config) for _ in range(3)]
        keepers.pop(0).close()
        keepers += [job.keeper(config) for _ in range(2)]
        for number, keeper in enumerate(keepers):
            keeper.save(f"out{number}").wait()
        for keeper in keepers:
            keeper.close()

    sandboxed(lambda: run(3, script, place=Hosts(3, share_disk=True).placing(0, 1, 2)))
    assert len(list(Path().glob("out*/shardkeep.json"))) == 4
