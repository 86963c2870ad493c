"""Runs launch.py in a fork of a process that has done its imports: they are half of a short run."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

HERE = Path(__file__).parent


def start_server():
    """It keeps the environment of this call, as far as imports read it."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(HERE), str(HERE.parent)])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    forkserver.set_forkserver_preload(["forked", "launch", "numpy.random", "numpy.ma"])
    forkserver.ensure_running()


def command(words, env, cwd, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, file in enumerate(outputs, 1):
        with open(file, "w") as stream:
            os.dup2(stream.fileno(), number)
    sys.argv[1:] = words
    sys.modules.pop("launch")
    runpy.run_module("launch", run_name="__main__", alter_sys=True)


def run(words, env, cwd, timeout):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out"), Path(folder, "err")
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=command, args=(words, env, os.path.abspath(cwd), outputs))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"{words} took over {timeout} s"
        finally:
            process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, *map(Path.read_text, outputs))
