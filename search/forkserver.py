"""The far side of search.workers: imports torch and Triton once, then forks a worker whenever asked.

A fresh interpreter takes seconds to get there, and a search needs one per core and one after every crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from space.errors import summary

_PR_SET_PDEATHSIG = 1


def serve(control_fd: int) -> None:
    control = socket.socket(fileno=control_fd)
    _preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for workers: their sockets tell of their end
    while True:
        request, fds, _, _ = socket.recv_fds(control, 1, 2)
        if not request:  # the search has ended, or died
            os._exit(0)
        if os.fork() == 0:
            control.close()
            _work(fds[0], fds[1], niceness=request[0])
        for fd in fds:
            os.close(fd)


def _preload() -> None:
    with contextlib.suppress(ImportError):  # the first task reports it
        from triton.runtime.cache import triton_key

        hashing = threading.Thread(target=triton_key)  # of all of Triton: a second, beside torch's import
        hashing.start()
        try:
            importlib.import_module("torch")
        finally:
            hashing.join()


def _work(channel_fd: int, output_fd: int, niceness: int) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that ending a worker also ends its compiler
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.nice(niceness)
        os.set_inheritable(channel_fd, False)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output_fd, stream.fileno())
        channel = Connection(channel_fd)
        channel.send(os.getpid())
        while True:
            task, args = channel.recv()
            module, name = task.split(":")
            try:
                channel.send((None, getattr(importlib.import_module(module), name)(*args)))
            except Exception as error:
                channel.send((type(error).__name__, summary(error)))
    finally:
        os._exit(0)
