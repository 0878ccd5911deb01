"""Two gloo ranks on loopback, kept alive to run one function after another."""

import datetime
import multiprocessing.connection
import os
import traceback

import torch
import torch.distributed as dist


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    while job := pipe.recv():
        try:
            job[0](rank, *job[1:])
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Ranks:
    def __init__(self, folders):
        self.folders, self.workers = folders, []

    def run(self, function, *args):
        if not self.workers:
            context, store = (
                torch.multiprocessing.get_context("spawn"),
                self.folders.mktemp("ranks"),
            )
            for rank in range(2):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, store / "store", theirs))
                process.start()
                theirs.close()
                self.workers.append((process, ours))
        waiting = [pipe for _, pipe in self.workers]
        for pipe in waiting:
            pipe.send((function, *args))
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, 300)
                assert ready, "the ranks hang"
                for pipe in ready:
                    error = pipe.recv()
                    assert error is None, error
                    waiting.remove(pipe)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
