"""Runs tests on real processes, which one `paddle.distributed.launch` starts on loopback.

    class MyTest(unittest.TestCase):
        @on_ranks
        def test_sum(self):  # the body runs on every rank, and passes if it does on all
            ...

    results = call_on_ranks(function, argument, size=2)  # what each rank returned

Ranks start with the first test of their number, and serve later ones from any module. A failure can
leave collectives out of step, so it ends the launch, and the next test starts another.
"""

import atexit
import contextlib
import functools
import multiprocessing.connection as ipc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path
from unittest import mock

WORLD_SIZE = 4
ROOT = Path(__file__).parents[2]
_ADDRESS = "FASTDEPLOY_TEST_RANKS_ADDRESS"  # set in the ranks alone
_TIMEOUT = 300
_GRACE = 5  # for the other ranks, once one has failed
_stores = []  # rank 0 serves them, so they must outlive the groups that it is not in


def launch_command(log_dir, *program, size=WORLD_SIZE):
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"]
    return [*launcher, f"--nproc_per_node={size}", f"--log_dir={log_dir}", *program]


def launch_environment():
    return os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "FASTDEPLOY_NUM_THREADS": "1",
    }


def on_ranks(test=None, *, dying=None):
    """Runs a test method on every rank. Rank `dying` must end its process during the test."""
    if test is None:
        return functools.partial(on_ranks, dying=dying)

    @functools.wraps(test)
    def run(self):
        if _ADDRESS in os.environ:
            return test(self)
        call_on_ranks(_run_test, self.id(), dying=dying)

    return run


def call_on_ranks(function, *args, size=WORLD_SIZE, dying=None):
    """Each surviving rank's result, in order. The ranks import the module of `function`."""
    results, failures = _Ranks.running(size).run(function, args, dying)
    assert not failures, "\n".join(f"rank {r}: {text}" for r, text in sorted(failures.items()))
    return [results[rank] for rank in sorted(results)]


def _run_test(test_id):
    result = unittest.TestResult()
    result.failfast = True
    unittest.defaultTestLoader.loadTestsFromName(test_id).run(result)
    problems = result.errors + result.failures + result.skipped
    assert not problems, "\n".join(f"{test}\n{text}" for test, text in problems)


def new_group(ranks):
    """`paddle.distributed.new_group`, which every rank calls, with a store of its own.

    Paddle's Gloo groups all publish their addresses under the same keys of one store, so a later
    group can read an earlier one's and fail to connect.
    """
    import paddle
    import paddle.distributed as dist

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = paddle.to_tensor([free.getsockname()[1]])
    dist.broadcast(port, 0)
    store = paddle.base.core.TCPStore("127.0.0.1", port.item(), dist.get_rank() == 0, WORLD_SIZE)
    _stores.append(store)
    with mock.patch.object(dist.collective, "_default_store", store):
        return dist.new_group(ranks)


class _Ranks:
    _by_size = {}  # noqa: RUF012

    @classmethod
    def running(cls, size):
        if size not in cls._by_size:
            cls._by_size[size] = cls(size)
        return cls._by_size[size]

    def __init__(self, size):
        self.size = size
        self.folder = tempfile.TemporaryDirectory(prefix="ranks")
        self.logs = Path(self.folder.name)
        self.ranks = {}
        address = str(self.logs / "socket")
        with socket.socket(socket.AF_UNIX) as server, open(self.logs / "launcher", "w") as log:
            server.bind(address)
            server.listen(size)
            self.launcher = subprocess.Popen(
                launch_command(self.logs, sys.executable, "-u", "-m", __name__, size=size),
                cwd=ROOT,
                env=launch_environment() | {_ADDRESS: address},
                stdout=log,
                stderr=log,
            )
            atexit.register(self.stop)
            self._accept(server)

    def _accept(self, server):
        deadline = time.monotonic() + _TIMEOUT
        while len(self.ranks) < self.size:
            if ipc.wait([server], 1):
                connection = ipc.Connection(server.accept()[0].detach())
                self.ranks[connection] = connection.recv()
            elif self.launcher.poll() is not None or time.monotonic() > deadline:
                log = self._log("launcher")
                self.stop()
                raise RuntimeError(f"the ranks did not start:\n{log}")

    def run(self, function, args, dying):
        """The results, and what went wrong, by rank."""
        for connection in self.ranks:
            connection.send((function, args))
        waiting, results, failures = dict(self.ranks), {}, {}
        while waiting and (ready := ipc.wait(list(waiting), _GRACE if failures else _TIMEOUT)):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    results[rank], failure = connection.recv()
                    failure = failure or (rank == dying and "did not die")
                except EOFError:
                    failure = rank != dying and f"died:\n{self._log(f'workerlog.{rank}')}"
                if failure:
                    failures[rank] = failure
                if dying is not None:
                    connection.close()  # the rank exits, which spares its neighbours Gloo's timeout
        failures |= dict.fromkeys(waiting.values(), "was left waiting")
        if failures or dying is not None:
            self.stop()
        return results, failures

    def _log(self, name):
        return (self.logs / name).read_text(errors="replace")[-3000:]

    def stop(self):
        atexit.unregister(self.stop)
        _Ranks._by_size.pop(self.size, None)
        for connection in self.ranks:
            connection.close()
        self.launcher.send_signal(signal.SIGTERM)  # it ends the ranks, and then itself
        self.launcher.wait()
        self.folder.cleanup()


def _serve():
    import paddle.distributed as dist

    dist.init_parallel_env()
    with ipc.Client(os.environ[_ADDRESS]) as parent, contextlib.suppress(EOFError):
        parent.send(dist.get_rank())
        while True:
            function, args = parent.recv()
            try:
                parent.send((function(*args), None))
            except Exception:
                parent.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve()
