"""The bytes that the sample strategies send and the loss that they reach, beside their peers."""

import os
import sys
import tempfile
from pathlib import Path

# Before torch is imported: ranks are forked, which an OpenMP pool does not survive.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1] / "python/support"))

from counted_gpt import train_gpt
from sharded import sample_config

STEPS = 200


def in_bf16(config):
    return {"strategy": config["strategy"] | {"compute": "bf16"}}


COMPARISONS = [
    {"torch DDP": None, "diloco, 50 local steps": sample_config("diloco")},
    {"full_shard": sample_config("full_shard"), "int8_shard": sample_config("int8_shard")},
    {
        "full_shard, bf16": in_bf16(sample_config("full_shard")),
        "int8_shard, bf16": in_bf16(sample_config("int8_shard")),
        "int8_shard, bf16, keep_codes": in_bf16(sample_config("int8_shard", keep_codes=True)),
    },
]


def main():
    print("| strategy | kB a step | ratio | loss | ratio |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for configs in COMPARISONS:
            results = {name: train_gpt(config, STEPS) for name, config in configs.items()}
            peer_sent, peer_loss = next(iter(results.values()))
            for name, (sent, loss) in results.items():
                print(
                    f"| {name} | {sent / 1e3:,.0f} | {sent / peer_sent:.3f} | {loss:.4f} "
                    f"| {loss / peer_loss:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
