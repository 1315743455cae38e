"""Starts a server in a process of its own, and waits for it."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def serving(command, log, ready, **options):
    """Yields the process once its output, which goes to the file `log`, holds `ready`."""
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        while ready not in (said := log.read_text(errors="replace")):
            assert process.poll() is None, said[-6000:]
            time.sleep(0.2)
        yield process
    finally:
        _stop(process)


def _stop(process):
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.terminate()
    for survivor in psutil.wait_procs(family, timeout=30)[1]:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()
