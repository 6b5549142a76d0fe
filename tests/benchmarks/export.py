"""Time and peak memory of `shardkeep export` beside `accelerate merge-weights`, on 5.5 GB."""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python/support"))

TOOLS = Path(sys.executable).parent
DEADLINE = 1800
COMMANDS = {
    "`accelerate merge-weights`": "accelerate merge-weights dcp out",
    "`shardkeep export`": "shardkeep export ours out",
    "`shardkeep export --dtype bf16`": "shardkeep export ours out --dtype bf16",
}


def save_both():
    # Imported in a child only: a program's peak memory starts at that of its parent.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    import shardkeep
    from ranks import run

    def rank_main(_):
        sizes = {"hidden_size": 2048, "intermediate_size": 5504, "num_attention_heads": 16}
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=22, vocab_size=65536, **sizes))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
        for parameter in model.parameters():
            parameter.detach().to_local().uniform_()
        dcp.save({"model": model.state_dict()}, checkpoint_id="dcp")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            keeper.save("ours").wait()

    run(2, rank_main, deadline=DEADLINE)


def measure(command):
    """Seconds until the output is on disk, peak resident MB, and MB of output."""
    program, *arguments = command.split()
    began = time.perf_counter()
    process = subprocess.Popen([TOOLS / program, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    os.sync()
    seconds = time.perf_counter() - began
    written = sum(file.stat().st_size for file in Path("out").iterdir())
    shutil.rmtree("out")
    os.sync()
    return seconds, usage.ru_maxrss * 1024 / 1e6, written / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="with 17 GB of room")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        os.chdir(folder)
        saver = multiprocessing.get_context("fork").Process(target=save_both)
        saver.start()
        saver.join()
        assert saver.exitcode == 0
        rounds = [list(map(measure, COMMANDS.values())) for _ in range(arguments.rounds)]
    print("| command | output, MB | time, s | ratio | peak, MB | ratio |")
    print("|---|---|---|---|---|---|")
    peer = None
    for name, figures in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        seconds, peaks, written = zip(*figures, strict=True)
        median, peak = statistics.median(seconds), max(peaks)
        peer = peer or (median, peak)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(
            f"| {name} | {written[0]:,.0f} | {median:.1f} ({spread}) "
            f"| {median / peer[0]:.2f} | {peak:,.0f} | {peak / peer[1]:.3f} |"
        )


if __name__ == "__main__":
    main()
