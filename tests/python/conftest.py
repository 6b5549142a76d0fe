import os
import runpy

# Before torch is imported: ranks are forked, which an OpenMP pool does not survive.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
for variable in (
    "SHARDKEEP_CONFIG",
    "WORLD_SIZE",
    *(n for n in os.environ if n.startswith("AWS_")),
):
    os.environ.pop(variable, None)
# No test may find the developer's own credentials, or ask the machine for any.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull

import pytest  # noqa: E402

import ages  # noqa: E402

if not ages.IS_NEWEST:
    os.environ["PYTHONPATH"] = str(ages.SHIMS)
    runpy.run_path(ages.SHIMS / "sitecustomize.py")

pytest.register_assert_rewrite(
    "ranks",
    "training",
    "engines",
    "exports",
    "frameworks",
    "native",
    "sharded",
    "sandbox",
    "trainers",
    "importing",
    "loops",
    "lightnings",
)


@pytest.fixture(autouse=True)
def _on_one_core(request):
    """Gloo's threads spin while they wait for each other, which across cores is far slower."""
    cores, worker = os.sched_getaffinity(0), os.environ.get("PYTEST_XDIST_WORKER")
    if worker and not request.node.get_closest_marker("races"):
        os.sched_setaffinity(0, [sorted(cores)[int(worker.removeprefix("gw")) % len(cores)]])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield
    os.sched_setaffinity(0, cores)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _where_stock_runs(request):
    if not ages.IS_NEWEST and hasattr(request.node, "callspec"):
        ages.skip_unless_stock_runs(request.node.callspec.params)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    import buckets

    with buckets.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new one, which the environment leads to through a proxy."""
    import buckets

    with buckets.Proxy(s3_server.port) as proxy:
        for name, value in buckets.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        made = buckets.Bucket(s3_server, proxy)
        yield made
        made.empty()


def pytest_report_header():
    import buckets

    return f"S3 server: {'MinIO' if buckets.MINIO.exists() else 'moto, since MinIO is missing'}"
