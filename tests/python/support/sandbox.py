"""Disks, hosts and system calls of a test's own. Linux's namespaces make them without root."""

import contextlib
import ctypes
import multiprocessing
import os
import select
import subprocess
import traceback
from pathlib import Path

from ranks import DEADLINE

_libc = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000


def _call(function, *arguments):
    if function(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")


def command(line):
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    return subprocess.run(
        line.split(), check=True, timeout=DEADLINE, env=environment, stdout=subprocess.PIPE
    ).stdout.decode()


def _enter_namespaces():
    user, group = os.getuid(), os.getgid()
    _call(_libc.unshare, _NEW_USER | _NEW_MOUNTS | _NEW_NETWORK)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    command("ip link set lo up")


def enter_own_mounts():
    _call(_libc.unshare, _NEW_MOUNTS)


def _enter_network():
    _call(_libc.unshare, _NEW_NETWORK)
    command("ip link set lo up")
    # Or getaddrinfo, if it is asked only for kinds of address that the host has, finds none.
    command("ip address add 127.0.0.2/8 dev lo")


def sandboxed(function, deadline=3 * DEADLINE):
    """Runs it in a process that has mounts and a network of its own, with nothing but loopback."""
    return _run_within(_enter_namespaces, function, deadline)


def isolated(function, deadline):
    """Likewise with only the network, for root, who stays root."""
    return _run_within(_enter_network, function, deadline)


def _run_within(enter, function, deadline):
    def main():
        try:
            enter()
            sender.send((None, function()))
        except BaseException:
            sender.send((traceback.format_exc(), None))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    sender.close()
    try:
        assert receiver.poll(deadline), "the sandbox hung"
        error, value = receiver.recv()
    finally:
        process.kill()
        process.join()
    assert error is None, error
    return value


class Hosts:
    """In a sandbox: hosts on one switch. Host n is 10.9.0.<n + 1> on its eth0.

    Unless they share it, each has its own directory `disk`, which from here is `disk<n>`.
    """

    def __init__(self, count, share_disk=False):
        self.share_disk = share_disk
        command("mount -t tmpfs run /run")
        command("ip link add switch up type bridge")
        Path("disk").mkdir()
        for host in range(count):
            Path(f"disk{host}").mkdir()
            command(f"ip netns add host{host}")
            command(f"ip link add port{host} up master switch type veth peer eth0 netns host{host}")
            self.on(host, f"ip address add 10.9.0.{host + 1}/24 dev eth0")
            self.on(host, "ip link set eth0 up")
            self.on(host, "ip link set lo up")

    def on(self, host, line):
        return command(f"ip netns exec host{host} {line}")

    def enter(self, host):
        with Path(f"/run/netns/host{host}").open() as network:
            _call(_libc.setns, network.fileno(), _NEW_NETWORK)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        if not self.share_disk:
            enter_own_mounts()
            command(f"mount --bind disk{host} disk")
            Path("disk/tmp").mkdir(exist_ok=True)
            os.environ["TMPDIR"] = os.path.abspath("disk/tmp")

    def placing(self, *hosts):
        """For `launch` and `run`: puts rank r on hosts[r]."""
        return lambda rank: self.enter(hosts[rank])

    def throttle(self, host, megabits):
        self.on(host, f"tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 64k latency 1s")

    @contextlib.contextmanager
    def cut_off(self, host):
        """Its packets vanish, and no connection is told."""
        command(f"ip link set port{host} nomaster")
        yield
        command(f"ip link set port{host} master switch")


@contextlib.contextmanager
def watching_opens(path):
    """Gives a function that says whether anybody has opened it since."""
    in_open = 0x20
    events = _libc.inotify_init1(0)
    assert _libc.inotify_add_watch(events, os.fsencode(path), in_open) >= 0
    try:
        yield lambda: bool(select.select([events], [], [], 0)[0])
    finally:
        os.close(events)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def refuse_system_call(name, code, *conditions):
    """It fails with `code`, for this thread and its later ones.

    Each condition is (index, mask, value), for `arguments[index] & mask == value`.
    """
    allow, fail, masked_equal = 0x7FFF0000, 0x50000, 7
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(allow))
    tests = (_Comparison * len(conditions))(*((i, masked_equal, m, v) for i, m, v in conditions))
    number = seccomp.seccomp_syscall_resolve_name(name.encode())
    _call(seccomp.seccomp_rule_add_array, rules, fail | code, number, len(tests), tests)
    _call(seccomp.seccomp_load, rules)
