"""Real Tk windows on a virtual screen."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

import mmrl
from mmrl.envs.loading import make_env
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import load_image
from mmrl.syntax.commands import Screen, read_command
from mmrl.types import Action, Command
from tests.support.rollouts import ROOT, live
from tests.support.runs import metrics

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("Xvfb") and os.environ.get("CI") != "true", reason="needs Xvfb"),
]
EXAMPLE = ROOT / "envs/desktop"
EDITOR = """
import json, os, sys, tkinter
root, seen = tkinter.Tk(), []
root.geometry("200x100+0+0")
text = tkinter.Text(root, background="#102030")
text.pack(expand=True, fill="both")
for kind in ("ButtonPress", "ButtonRelease", "Triple-Button", "Motion"):
    root.bind(f"<{kind}>", lambda e, kind=kind: seen.append([kind, e.num, e.x_root, e.y_root, e.state & 1]))
text.bind("<Control-s>", lambda _: open("saved", "w").close())
def answer(*_):
    sys.stdin.readline(), root.update()
    print(json.dumps([text.get("1.0", "end-1c"), seen, dict(os.environ)]), flush=True)
    seen.clear()
root.tk.createfilehandler(sys.stdin, tkinter.READABLE, answer)
root.mainloop()
"""


class Editor(mmrl.Desktop):
    def setup(self, task):
        self.app = self.launch(sys.executable, "-c", EDITOR, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def success(self, task):
        print(file=self.app.stdin, flush=True)
        self.text, self.seen, self.variables = json.loads(self.app.stdout.readline())
        return (self.folder / "saved").exists()


def do(env, text):
    return env.step(Action(command=read_command(text, env.actions, Screen((200, 100)))))


def test_every_action_reaches_the_window(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with closing(Editor(size=(200, 100), settle=0)) as env:
        env.reset(live())
        for text, event in {
            "pyautogui.click(20, 30)": ["ButtonPress", 1, 20, 30, 0],
            "pyautogui.tripleClick(90, 30)": ["Triple-Button", 1, 90, 30, 0],
            "pyautogui.middleClick(21, 31)": ["ButtonPress", 2, 21, 31, 0],
            "right_click(point='22 32', hold='shift')": ["ButtonPress", 3, 22, 32, 1],
            "pyautogui.scroll(-1, 23, 33)": ["ButtonRelease", 5, 23, 33, 0],
            "mobile.long_press(24, 34, 0.01)": ["ButtonRelease", 1, 24, 34, 0],
            "drag(point='5 5', to='150 60')": ["ButtonRelease", 1, 150, 60, 0],
            "pyautogui.moveTo(70, 80)": ["Motion", "??", 70, 80, 0],
        }.items():
            outcome = do(env, text)
            assert (outcome.ending, event in env.seen) == (None, True), (text, env.seen)
        assert load_image(outcome.observation.source).getpixel((150, 50)) == (0x10, 0x20, 0x30)
        typed = "--help $(id) 'A'\nsleep 9"
        for text in (f"pyautogui.write({typed + 'x'!r})", "pyautogui.press('backspace')", "pyautogui.press('+')"):
            do(env, text)
        assert env.text == f"{typed}+"
        for text in ("pyautogui.press('exec')", r"pyautogui.write('\0')", "pyautogui.write('É')"):
            with pytest.raises(InvalidAction):
                do(env, text)
        assert (env.variables["HOME"], "HF_TOKEN" in env.variables) == (str(env.folder), False)
        stranger = {"DISPLAY": env.variables["DISPLAY"], "XAUTHORITY": os.devnull, "PATH": os.environ["PATH"]}
        assert subprocess.run(["xdotool", "getmouselocation"], env=stranger, capture_output=True).returncode
        assert do(env, "pyautogui.hotkey('ctrl', 's')").ending == "success"
        app, folder = env.app, env.folder
        env.end_episode()
        assert (app.poll() is None, folder.exists()) == (False, False)
    assert "Xvfb" not in [child.name() for child in psutil.Process().children()]


def test_a_command_that_opens_no_window_is_named():
    for command, message in {"false": "ended with status 1", "no-such-program": "cannot be started"}.items():
        with closing(make_env("desktop", {"command": command, "size": [64, 64]})) as env:
            with pytest.raises(InputError, match=message):
                env.reset(live(), with_expert=False)
            assert not env.reports_success()


def test_the_example_starts_from_its_seed_alone_and_its_expert_succeeds():
    with closing(make_env(f"{EXAMPLE}/hooks.py:PressButton", {})) as env:
        starts = []
        for seed in (1, 2, 3, 1):
            starts.append(first := env.reset(live(seed=seed), with_expert=True))
            x1, y1, x2, _ = first.expert_action.target
            beside = Command("click", {"point": (x1 - 1 if x1 else x2 + 1, y1)})
            assert env.step(Action(command=beside), last=False).ending is None
            assert env.step(Action(command=first.expert_action), last=False).ending == "success"
    assert [start.state == starts[0].state for start in starts] == [True, False, False, True]


def test_the_examples_recipe_trains(tiny, tmp_path):
    small = {"model.name": tiny(), "model.tower_layers": 1, "env.workers": 1, "train.steps": 1, "eval.limit": 2}
    run = mmrl.train(EXAMPLE / "recipe.yaml", small | {"run.dir": tmp_path / "run", "rollout.group_size": 2})
    (step,) = metrics(run.dir)
    assert (step["grad_norm"] > 0, step["lost_episodes"]) == (True, 0)
