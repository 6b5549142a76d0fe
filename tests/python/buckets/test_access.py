"""Credentials, endpoints and permissions."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

import shardkeep
from buckets import KEY, SECRET, Proxy
from counting import Counting, step_in
from native import output_of
from ranks import error_of, logged, run


def without_keys(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)


def test_what_is_missing_is_named_by_track(bucket, monkeypatch):
    assert "NoSuchBucket; create the bucket" in error_of(Counting, dir="s3://no-such-bucket/run")
    bucket.proxy.refuses_writes.value = True
    error = error_of(Counting, dir=bucket.run)
    assert f"cannot write {bucket.run}/" in error
    assert "PutObject with AccessDenied" in error
    assert KEY not in error
    without_keys(monkeypatch)
    with pytest.raises(shardkeep.StorageError, match="no AWS credentials were found"):
        Counting(dir=bucket.run)


def test_a_job_without_an_optimizer_needs_only_to_read(bucket):
    with Counting(dir=bucket.run) as job:
        job.step()
        job.keeper.save().wait()
    bucket.proxy.refuses_writes.value = True
    with shardkeep.Keeper({"checkpoint": {"dir": bucket.run}}) as keeper:
        keeper.track(model=job.model)
        assert keeper.load() == 1


def test_a_profile_gives_the_endpoint_and_keys_that_are_read_again_once_they_expire(
    bucket, monkeypatch
):
    def write_keys(key):
        text = f"[mine]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n"
        Path("credentials").write_text(text)

    without_keys(monkeypatch)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    endpoint = f"endpoint_url = http://127.0.0.1:{bucket.proxy.port}"
    Path("config").write_text(
        f"[profile mine]\nservices = own\n[services own]\ns3 =\n  {endpoint}\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "mine")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    write_keys("expired-key")
    with Counting() as job:
        job.step()
        error = error_of(lambda: job.keeper.save(bucket.run).wait())
        assert "ExpiredToken" in error
        assert "expired-key" not in error
        write_keys(KEY)
        assert step_in(job.keeper.save(bucket.run).wait()) == 1
    assert not any(KEY.encode() in bucket.get(key) for key in bucket.sizes())


def test_credentials_with_a_date_are_renewed_before_it(bucket, monkeypatch):
    given = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}
    Path("give.py").write_text(
        "import json, time\n"
        "open('asked', 'a').write('x')\n"
        "date = time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(time.time() + 1))\n"
        f"print(json.dumps({json.dumps(given)} | {{'Expiration': date}}))\n"
    )
    Path("config").write_text(f"[default]\ncredential_process = {sys.executable} -S give.py\n")
    without_keys(monkeypatch)
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    with Counting() as job:
        job.keeper.save(bucket.run).wait()
        asked = len(Path("asked").read_text())
        bucket.proxy.delay.value = 0.2
        job.keeper.save(bucket.run).wait()
    assert len(Path("asked").read_text()) > asked


def test_a_server_that_ignores_conditions_is_found_out_and_still_serves_one_job(bucket):
    def script(_):
        with Counting(dir=bucket.run) as job:
            for _ in range(2):
                job.step()
                job.keeper.save(f"{bucket.run}/last").wait()
        return logged

    bucket.proxy.ignores_conditions.value = True
    (warning,) = run(1, script)[0]
    assert "does not honour conditional writes" in warning
    assert step_in(bucket.run) == 2
    assert bucket.names() == ["last"]


@pytest.fixture
def tls_proxy(bucket, monkeypatch):
    names = "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"
    files = "-keyout", "key.pem", "-out", "authority.pem"
    output_of("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files)
    Path("both.pem").write_text(Path("key.pem").read_text() + Path("authority.pem").read_text())
    with Proxy(bucket.server.port, "both.pem") as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://localhost:{proxy.port}")
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(variable, "localhost")
        yield proxy


def test_a_job_resumes_over_tls_with_an_authority_of_its_own(bucket, tls_proxy, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", "authority.pem")
    with Counting(40, dir=bucket.run) as job:
        job.step()
        job.keeper.save().wait()
        job.step()
        assert job.load() == 1
    assert tls_proxy.fetched.value > 40 << 20


@pytest.mark.variant  # the library waits up to 30 s after a failed handshake
def test_a_server_with_an_unknown_certificate_gets_no_request(bucket, tls_proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    assert "TLS" in error_of(Counting, dir=bucket.run)
    assert tls_proxy.requests.value == 0


def test_a_missing_permission_to_read_is_named_by_track(bucket):
    bucket.put("run/config.yaml", b"")
    bucket.proxy.refuses.value = b"^(GET|HEAD) /[^/?]+/[^?]"
    assert "HeadObject with HTTP 403" in error_of(Counting, dir=bucket.run)
    assert bucket.names() == ["config.yaml"]


def test_one_lost_request_is_not_taken_for_a_server_without_conditions(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def script(rank):
        for number in range(1, 8):
            bucket.proxy.fail("reset", number)
            with contextlib.suppress(shardkeep.StorageError):
                Counting(dir=f"{bucket.run}{number}").keeper.close()
        return [one for one in logged if "conditional" in one]

    assert run(1, script) == [[]]
