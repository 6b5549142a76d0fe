import os

# Before torch is imported: ranks are forked, which an OpenMP pool does not survive.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
for variable in ("SHARDKEEP_CONFIG", "WORLD_SIZE"):
    os.environ.pop(variable, None)

import pytest  # noqa: E402

pytest.register_assert_rewrite("ranks", "training", "engines", "frameworks", "native", "sharded")


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
