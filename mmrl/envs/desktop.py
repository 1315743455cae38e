"""Linux programs on a virtual screen."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmrl.envs.screen import CHARACTER_KEYS, ScreenEnv, duration, key_names, typed_text
from mmrl.envs.x_server import XServer
from mmrl.errors import InputError
from mmrl.modalities.image import png_bytes
from mmrl.syntax.commands import CLICKS, DESKTOP_ACTIONS
from mmrl.types import Command, Screenshot, Task
from mmrl.workers.guard import kill_tree

OPENING_SECONDS = 30
_BUTTONS = {"left": 1, "middle": 2, "right": 3}
_WHEEL, _NOTCHES = {"up": 4, "down": 5, "left": 6, "right": 7}, 5  # X's buttons, and how often one scroll presses them
_DRAG_STEPS = 5
_KEYS = {
    **{key: hex(ord(key)) for key in CHARACTER_KEYS},  # by its code, so that none means more to xdotool
    **{key.lower(): key for key in ("Tab", "Escape", "BackSpace", "Delete", "Home", "End", "Insert", "space", "Menu")},
    **{key.lower(): key for key in ("Up", "Down", "Left", "Right", *(f"F{n}" for n in range(1, 13)))},
}
_KEYS |= {"enter": "Return", "pageup": "Prior", "pagedown": "Next"}
_KEYS |= {"ctrl": "Control_L", "alt": "Alt_L", "shift": "Shift_L", "meta": "Super_L"}


class Desktop(ScreenEnv):
    """Tasks in a Linux program, on an X screen of this worker's own. Subclass it for hooks.

    In them, `self.launch` starts a program on the screen, and `self.folder` is the episode's empty home folder.
    """

    actions = DESKTOP_ACTIONS

    def __init__(
        self, command: str | Sequence[str] = (), size: Sequence[int] = (1280, 720), settle: float = 0.3
    ) -> None:
        """`command` is started anew in each episode, after `setup`. `size` is the screen's, in pixels."""
        is_pair = isinstance(size, Sequence) and len(size) == 2
        if not (is_pair and all(isinstance(side, int) and 0 < side <= 8192 for side in size)):
            raise InputError("size must be [width, height], and at most 8192 pixels a side.")
        super().__init__(settle)
        self._command = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
        self._size, self._x = size, XServer(size)
        self._lasting = self._cleanup = ExitStack()  # until the first reset, what is launched lasts
        self._lasting.callback(self._x.close)
        self._new_folder()

    def launch(self, *command: str | os.PathLike[str], **popen: Any) -> "subprocess.Popen[Any]":
        """Starts a program on the screen, until the episode's end, or from `__init__` until the worker's.

        It gets none of the trainer's variables but `PATH`, since they hold keys and lead to the user's own session.
        `popen` are further arguments for `subprocess.Popen`, of which `env` adds variables.
        """
        variables = self._x.variables | {"HOME": str(self.folder)} | popen.pop("env", {})
        settings = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "env": variables, "process_group": 0} | popen
        try:
            process = self._cleanup.enter_context(subprocess.Popen(command, **settings))
        except OSError as error:
            raise InputError(f"{command[0]} cannot be started: {error.strerror}. Give its full path.") from None
        self._cleanup.callback(kill_tree, process.pid)
        return process

    def perform(self, command: Command) -> None:
        point = command.arguments.get("point") or [side / 2 for side in self._size]
        held = _x_keys(command.arguments.get("hold", ""))
        move, hold, release = _move_to(point), ["keydown", held] if held else [], ["keyup", held] if held else []
        match command.name:
            case name if name in CLICKS:
                self._x.xdotool(*move, *hold, *_clicks(_BUTTONS[CLICKS[name][0]], CLICKS[name][1]), *release)
            case "scroll":
                self._x.xdotool(*move, *hold, *_clicks(_WHEEL[command["direction"]], _NOTCHES), *release)
            case "move":
                self._x.xdotool(*move)
            case "long_press":
                self._x.xdotool(*move, "mousedown", 1, "sleep", f"{duration(command):.3f}", "mouseup", 1)
            case "drag":
                shares = (step / _DRAG_STEPS for step in range(1, _DRAG_STEPS + 1))
                path = ([a + (b - a) * share for a, b in zip(point, command["to"], strict=True)] for share in shares)
                self._x.xdotool(*move, "mousedown", 1, *(word for at in path for word in _move_to(at)), "mouseup", 1)
            case "type":  # xdotool lends a key to any other character for a moment, which a program often misses
                self._x.xdotool("type", "--file", "-", text=typed_text(command, only_ascii=True))
            case "key":
                self._x.xdotool("key", _x_keys(command["key"]))
            case _:
                super().perform(command)

    def end_episode(self) -> None:
        with self._cleanup:
            super().end_episode()

    def close(self) -> None:
        with self._lasting:
            self._cleanup.close()

    def _start(self, task: Task) -> None:
        if self._cleanup is not self._lasting:
            self._cleanup.close()
        self._cleanup = ExitStack()
        self._new_folder()
        self._x.xdotool(*_move_to([side / 2 for side in self._size]))  # wherever it was left might be highlighted
        self.setup(task)
        app = self.launch(*self._command) if self._command else None
        until = time.monotonic() + OPENING_SECONDS
        while self._x.picture().getbbox() is None:  # the bare screen is black
            if app and app.poll():
                raise InputError(f"{self._command[0]} ended with status {app.returncode} before it opened a window.")
            if time.monotonic() > until:
                raise InputError(f"no window opened in {OPENING_SECONDS} s. Give env.options.command, or use `launch`.")
            time.sleep(0.02)

    def _new_folder(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="mmrl-home-"))
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)

    def _screenshot(self) -> Screenshot:
        return Screenshot(png_bytes(self._x.picture()))


def _move_to(point: Sequence[float]) -> list[object]:
    return ["mousemove", *map(int, point)]


def _clicks(button: int, times: int) -> list[object]:
    return ["click", "--repeat", times, "--delay", 20, button]


def _x_keys(combination: str) -> str:
    return "+".join(key_names(combination, _KEYS))
