"""The tool `python`: an interpreter for each episode, in a sandbox. `python -m` tries it on this machine."""

import base64
import json
import os
import re
import select
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import PIL.Image
import psutil
from pydantic import Base64Bytes, BaseModel, Field

from mmrl.envs.tools.definition import MAX_CHARACTERS, tool
from mmrl.envs.tools.python import kernel
from mmrl.envs.tools.python.sandbox import REMEDY, Sandbox
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import load_image, png_bytes
from mmrl.types import Task

_MEGABYTE = 2**20
_MOST_OUTPUT, _MOST_FILES = _MEGABYTE, 10_000
_LONGEST_REPLY = kernel.MOST_PICTURES * kernel.LONGEST_SIDE**2 * 6  # four bytes a pixel, in base64
_POLL_MILLISECONDS = 100
_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")  # in a repr. It differs from run to run
_Side = Annotated[int, Field(ge=1, le=kernel.LONGEST_SIDE)]


class _Picture(BaseModel):
    size: tuple[_Side, _Side]
    pixels: Base64Bytes


class _Reply(BaseModel):
    """The model's code can write what it likes in the kernel's place, so every part is checked."""

    error: Annotated[str, Field(max_length=MAX_CHARACTERS)] = ""
    pictures: Annotated[list[_Picture], Field(max_length=kernel.MOST_PICTURES)] = []


class _Stopped(Exception):
    """The interpreter has ended, or has passed a limit and must."""


@dataclass
class Python:
    """Runs model-written code in a sandbox, with its variables and files kept for the episode."""

    memory_mb: Annotated[int, Field(ge=64, le=65536)] = 1024
    """The interpreter's address space."""
    scratch_mb: Annotated[int, Field(ge=1, le=65536)] = 64
    """The size of its folder, beside the row's images. The folder is in memory."""

    expects_timeouts = True

    def __post_init__(self) -> None:
        self._sandbox: Sandbox | None = None

    def check(self) -> None:
        """Raises `InputError` where the sandbox cannot start."""
        self._start(0)

    @tool
    def python(self, code: str, task: Task) -> Any:
        """Run Python, and see what it prints, its last line's value and the images that it saves. Variables are kept.
        Any images of the question are the files image_1.png, image_2.png and so on."""
        # Only their upright pixels, since a file's name or metadata can give the answer away.
        images = enumerate(() if self._sandbox else task.images, 1)
        files = {f"image_{number}.png": png_bytes(load_image(image.source)) for number, image in images}
        sandbox = self._sandbox or self._start(sum(map(len, files.values())))
        request = {"code": code, "files": {name: base64.b64encode(own).decode() for name, own in files.items()}}
        try:
            sandbox.resume()
            printed, reply = _exchange(sandbox, json.dumps(request).encode() + b"\n")
            sandbox.pause()
            _refuse_many_files(sandbox)
            parsed = _Reply.model_validate_json(reply)
            pictures = [PIL.Image.frombytes("RGBA", own.size, own.pixels) for own in parsed.pictures]
        except (_Stopped, OSError, ValueError, psutil.Error) as error:
            self.close()
            cause = error if isinstance(error, _Stopped) else "The interpreter has crashed."
            raise InvalidAction(f"{cause} Its variables and files are gone.") from None
        text = _ADDRESS.sub("", printed.decode(errors="replace")).rstrip()
        if parsed.error:
            raise InvalidAction(f"{_ADDRESS.sub('', parsed.error)}\n{text:.{MAX_CHARACTERS}}".rstrip())
        return [*filter(None, [text]), *pictures] if pictures else text

    def close(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.close()

    def _start(self, image_bytes: int) -> Sandbox:
        program, memory = Path(kernel.__file__).read_text("utf-8"), str(self.memory_mb * _MEGABYTE)
        self._sandbox = sandbox = Sandbox(program, [memory], self.scratch_mb * _MEGABYTE + image_bytes)
        os.set_blocking(sandbox.replies, True)
        if not os.read(sandbox.replies, 16):  # its greeting
            os.set_blocking(sandbox.output, True)
            said = os.read(sandbox.output, 4096).decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise InputError(f"The sandbox cannot start: {said.rstrip('.')}. {REMEDY}")
        return sandbox


def _exchange(sandbox: Sandbox, request: bytes) -> tuple[bytes, bytes]:
    """Sends a request, and returns what was printed and the reply. The call's deadline interrupts a long wait."""
    unsent, printed, reply = memoryview(request), bytearray(), bytearray()
    events = select.poll()
    events.register(sandbox.requests, select.POLLOUT)
    events.register(sandbox.replies, select.POLLIN)
    events.register(sandbox.output, select.POLLIN)
    while not reply.endswith(b"\n"):
        ready = dict(events.poll(_POLL_MILLISECONDS))
        if sandbox.requests in ready and not (unsent := unsent[os.write(sandbox.requests, unsent) :]):
            events.unregister(sandbox.requests)
        if sandbox.replies in ready:
            reply += (piece := os.read(sandbox.replies, _MEGABYTE))
            if not piece or len(reply) > _LONGEST_REPLY:
                raise ConnectionError("the kernel is gone")
        with suppress(BlockingIOError):  # read last, so that nothing from before the reply is missed
            printed += os.read(sandbox.output, _MEGABYTE)
        if len(printed) > _MOST_OUTPUT:
            raise _Stopped("The code printed too much, and was stopped.")
        _refuse_many_files(sandbox)
    return bytes(printed), bytes(reply)


def _refuse_many_files(sandbox: Sandbox) -> None:
    if sandbox.count_files() > _MOST_FILES:
        raise _Stopped("The code made too many files, and was stopped.")


if __name__ == "__main__":
    try:
        (trial := Python()).check()
    except InputError as error:
        sys.exit(str(error))
    trial.close()
    print("Model-written code runs under bubblewrap")
