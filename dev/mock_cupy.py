"""A stand-in for as much of CuPy as a rank needs to start, which notes each use of a GPU.

As in CuPy, each thread has a current device, and a new thread's is GPU 0. A call that would give a
device a context adds a line to contexts.txt: the process, the thread and the device.
"""

import os
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np

gpus = 8
chip = "120"
sums_fail = False
current = threading.local()


def touch():
    with open("contexts.txt", "a") as file:
        thread = threading.current_thread().name.replace(" ", "")
        print(os.getpid(), thread, Device().id, file=file)


class Device:
    def __init__(self, number=None):
        self.id = getattr(current, "id", 0) if number is None else number

    def use(self):
        current.id = self.id
        touch()

    @property
    def compute_capability(self):
        touch()  # CuPy selects the current device again, after a look at this one
        return chip


class Event:
    @property
    def done(self):
        """No sum ends, so that the watchdog's thread comes to look."""
        touch()
        return False


class Stream:
    ptr = 0

    def __init__(self, **_):
        touch()

    def __enter__(self):
        return self

    def record(self):
        touch()
        return Event()

    def wait_event(self, event):
        touch()


class NcclError(RuntimeError):
    pass


class Communicator:
    def __init__(self, size, unique, rank):
        touch()

    def allReduce(self, *_):
        if sums_fail:
            raise NcclError("NCCL_ERROR_UNHANDLED_CUDA_ERROR")


def zeros(size, dtype):
    touch()
    return SimpleNamespace(size=size, dtype=np.dtype(dtype), data=SimpleNamespace(ptr=0))


def install(launch):
    """Where it would make its model, a lone rank ends. Rank 0 of several waits, and the others
    wait for a sum."""

    def stop_here(*_, **__):
        if not joined:
            sys.exit(0)
        if Device().id:
            joined[0].sum(zeros(1, "f"))
        time.sleep(99)

    def start_nccl(ranks, share_gpu, real=launch.Ranks.start_nccl):
        joined.append(ranks)
        real(ranks, share_gpu)

    joined = []
    nccl = SimpleNamespace(available=True, get_unique_id=lambda: b"id", NcclError=NcclError)
    vars(nccl).update(NcclCommunicator=Communicator, NCCL_FLOAT32=7, NCCL_SUM=0)
    cuda = SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=Stream, nccl=nccl)
    cuda.is_available = lambda: True
    cuda.runtime = SimpleNamespace(getDeviceCount=lambda: gpus)
    launch.cp = SimpleNamespace(cuda=cuda, zeros=zeros)
    launch.find_spec = bool
    launch.import_module = lambda name: nccl
    launch.kernels.to_host = lambda x: touch()
    launch._draw_weights = stop_here
    launch.Ranks.start_nccl = start_nccl
