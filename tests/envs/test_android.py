"""The Android environment, with a fake adb. Like the real one, it joins a `shell`'s words for a shell to run."""

import random

import pytest

import mmrl
from mmrl.envs.loading import make_env
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import image_size
from mmrl.syntax.commands import Screen, read_command
from mmrl.types import Action, Command
from tests.support.rollouts import live
from tests.support.rows import picture

ADB = r"""#!/bin/sh
cd "$(dirname "$0")"
[ "$1 $2" = "-s phone-1" ] || { echo "error: device '$2' not found" >&2; exit 1; }
kind=$3
shift 3
log() { printf '%s\037' "$@" >>log; echo >>log; }
input() { log input "$@"; }
monkey() { log monkey "$@"; }
case $kind in
    exec-out) [ "$*" = "screencap -p" ] && cat screen.png ;;
    shell) eval "$*" ;;
esac
"""


class Phone(mmrl.Android):
    def success(self, task):
        return self.shell("cat", "state") == "done"


@pytest.fixture
def adb(tmp_path):
    picture(size=(90, 180)).save(tmp_path / "screen.png")
    (tmp_path / "state").touch()
    (tmp_path / "adb").write_text(ADB)
    (tmp_path / "adb").chmod(0o755)
    return tmp_path / "adb"


@pytest.fixture
def phone(adb):
    return Phone("phone-1", {"Clock": "com.android.deskclock"}, str(adb), settle=0)


@pytest.fixture
def logged(tmp_path):
    """The arguments that the device's programs were given since this was last called."""

    def take():
        lines = (tmp_path / "log").read_text().split("\n")[:-1]
        (tmp_path / "log").write_text("")
        return [line.split("\x1f")[:-1] for line in lines]

    return take


def do(env, text):
    return env.step(Action(command=read_command(text, env.actions, Screen((90, 180)))))


def test_each_action_reaches_the_device(phone, logged, tmp_path):
    assert image_size(phone.reset(live()).source) == (90, 180)
    assert [words[-1] for words in logged()] == ["KEYCODE_WAKEUP", "KEYCODE_HOME"]
    for text, expected in {
        "click(point='10.6 20')": "input tap 10 20",
        "long_press(point='10 20', time='2')": "input swipe 10 20 10 20 2000",
        "long_press(point='10 20', time='1e9')": "input swipe 10 20 10 20 10000",
        "mobile.swipe([5, 150], [6, 30])": "input swipe 5 150 6 30 400",
        "scroll(direction='down')": "input swipe 45 90 45 30 400",
        "press_back()": "input keyevent KEYCODE_BACK",
        '{"action": "system_button", "button": "Menu"}': "input keyevent KEYCODE_APP_SWITCH",
        '{"action": "key", "text": "volume_up"}': "input keyevent KEYCODE_VOLUME_UP",
        "hotkey(key='ctrl a')": "input keycombination KEYCODE_CTRL_LEFT KEYCODE_A",
        "open_app(app_name=' clock')": "monkey -p com.android.deskclock -c android.intent.category.LAUNCHER 1",
    }.items():
        assert (do(phone, text).ending, logged()) == (None, [expected.split()])
    for text, reason in {
        "open_app(app_name='Maps')": "Clock",
        "hotkey(key='a;b')": "no key",
        "type(content='é')": "ASCII",
    }.items():
        with pytest.raises(InvalidAction, match=reason):
            do(phone, text)
    assert (do(phone, "finished()").ending, logged()) == ("failure", [])
    (tmp_path / "state").write_text("done")
    assert do(phone, "mobile.wait(0)").ending == "success"


def test_the_policys_text_stays_text_in_the_devices_shell(phone, logged, tmp_path):
    pieces = [*"'\"\\ ;|&<>*?~#$%s!(){}\n\t-", "$(echo ran)", "`echo ran`", "; echo >ran ", "$HOME", "%s"]
    chance = random.Random(0)
    for text in ["".join(pieces), *("".join(chance.choices(pieces, k=8)) for _ in range(20))]:
        phone.perform(Command("type", {"text": text}))
        keys = {"KEYCODE_ENTER": "\n", "KEYCODE_TAB": "\t"}
        typed = (word.replace("%s", " ") if kind == "text" else keys[word] for _, kind, word in logged())
        assert "".join(typed) == text
    assert not (tmp_path / "ran").exists()


def test_what_is_missing_is_named(adb, phone, tmp_path):
    for options, message in [
        ({}, "adb devices"),
        ({"instance": "phone-1", "adb": str(tmp_path / "none")}, "platform tools"),
        ({"instance": "phone-2", "adb": str(adb)}, "'phone-2' not found"),
    ]:
        with pytest.raises(InputError, match=message):
            make_env("android", options)
    assert phone.reports_success()
    assert not make_env("android", {"instance": "phone-1", "adb": str(adb)}).reports_success()
    (tmp_path / "screen.png").write_text("Error: secure window")
    with pytest.raises(RuntimeError, match=r"no picture.*secure window"):
        phone.reset(live())
