"""An Android phone or emulator, through adb."""

import re
import shlex
import shutil
import string
import subprocess
from collections.abc import Mapping

from mmrl.envs.screen import ScreenEnv, duration, key_names, typed_text
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.files import kind_of
from mmrl.syntax.commands import PHONE_ACTIONS
from mmrl.types import Command, Screenshot, Task

SWIPE_MS = 400
_BUTTONS = {"back": "BACK", "home": "HOME", "menu": "APP_SWITCH", "enter": "ENTER"}  # Qwen's menu is the recent apps
_ADB_KEYS = "BACK HOME MENU ENTER APP_SWITCH TAB SPACE ESCAPE SEARCH CLEAR CAMERA POWER PAGE_UP PAGE_DOWN MOVE_HOME"
_ADB_KEYS += " MOVE_END VOLUME_UP VOLUME_DOWN VOLUME_MUTE DPAD_UP DPAD_DOWN DPAD_LEFT DPAD_RIGHT DPAD_CENTER"
_KEYS = {
    **{key.lower().replace("_", ""): key for key in [*_ADB_KEYS.split(), *string.ascii_uppercase, *string.digits]},
    **{key: f"DPAD_{key.upper()}" for key in ("up", "down", "left", "right")},
    **{key: f"{key.upper()}_LEFT" for key in ("ctrl", "alt", "shift", "meta")},
    **dict.fromkeys(("backspace", "delete"), "DEL"),  # adb's DEL, which models write, erases backwards
    "forwarddel": "FORWARD_DEL",
    "end": "MOVE_END",
}
# `input text` turns %s into a space and has no escape for it, so the two are typed apart.
_TYPED_APART = re.compile(r"([\n\t])|(?<=%)(?=s)")


class Android(ScreenEnv):
    """Tasks on a device that adb reaches. Subclass it for hooks, in which `self.shell` runs a command on the device."""

    actions = PHONE_ACTIONS

    def __init__(
        self, instance: str | None = None, apps: Mapping[str, str] | None = None, adb: str = "adb", settle: float = 1
    ) -> None:
        """`instance` is the device's serial. `apps` gives the package of each app that the policy may `open`."""
        if instance is None:
            raise InputError("list the serials that `adb devices` shows, as in 'env.instances=[emulator-5554]'.")
        if not shutil.which(adb):
            raise InputError(f"{adb} was not found. Install Android's platform tools, or set env.options.adb.")
        if not isinstance(apps, Mapping | None):
            raise InputError("apps must give each name its package, as in {Clock: com.google.android.deskclock}.")
        super().__init__(settle)
        self.instance, self._adb, self._apps = instance, adb, {str(name): own for name, own in (apps or {}).items()}
        try:
            self.adb("get-state")
        except RuntimeError as error:
            raise InputError(f"{error} Check that `adb devices` lists {instance}.") from None

    def adb(self, *words: str) -> bytes:
        """The output of adb with these arguments, for this device. A failure raises `RuntimeError`."""
        done = subprocess.run([self._adb, "-s", self.instance, *words], stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise RuntimeError(f"adb {' '.join(words):.60} ended with status {done.returncode}: {said:.300}")
        return done.stdout

    def shell(self, *words: object) -> str:
        """Runs a program on the device. adb hands its arguments to a shell there, so each is quoted to stay a word."""
        return self.adb("shell", shlex.join(map(str, words))).decode(errors="replace")

    def perform(self, command: Command) -> None:
        point = [int(value) for value in command.arguments.get("point", ())]
        match command.name:
            case "click":
                self.shell("input", "tap", *point)
            case "long_press":
                self.shell("input", "swipe", *point, *point, round(1000 * duration(command)))
            case "swipe":
                self.shell("input", "swipe", *point, *map(int, command["to"]), SWIPE_MS)
            case "type":
                self._type(typed_text(command, only_ascii=True))
            case "key":
                self._press(*key_names(command["key"], _KEYS))
            case "button":
                self._press(_BUTTONS[command["button"]])
            case "open":
                self.shell("monkey", "-p", self._package(command["text"]), "-c", "android.intent.category.LAUNCHER", 1)
            case _:
                super().perform(command)

    def _type(self, text: str) -> None:
        for piece in filter(None, _TYPED_APART.split(text)):
            if piece in ("\n", "\t"):
                self._press("ENTER" if piece == "\n" else "TAB")
            else:
                self.shell("input", "text", piece.replace(" ", "%s"))

    def _press(self, *keys: str) -> None:
        self.shell("input", "keycombination" if keys[1:] else "keyevent", *(f"KEYCODE_{key}" for key in keys))

    def _package(self, name: str) -> str:
        for known, package in self._apps.items():
            if name.casefold().strip() in (known.casefold(), package.casefold()):
                return package
        choice = f"Choose from: {', '.join(self._apps)}." if self._apps else "Click on its icon."
        raise InvalidAction(f"The app {name:.40} cannot be opened by name. {choice}")

    def _start(self, task: Task) -> None:
        self._press("WAKEUP")
        self._press("HOME")
        self.setup(task)

    def _screenshot(self) -> Screenshot:
        if kind_of(picture := self.adb("exec-out", "screencap", "-p")) != "image":
            raise RuntimeError(f"screencap gave no picture: {picture[:200]!r}")
        return Screenshot(picture)
