"""BrowserGym, where it is installed. It pins an older Playwright than mmrl's own browser tasks need."""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from mmrl.envs.loading import make_env
from mmrl.errors import InputError
from mmrl.types import Action, Command
from tests.support.rollouts import live


def test_a_benchmark_that_is_not_installed_is_named():
    with pytest.raises(InputError, match=r"browsergym\.nowhere cannot be imported"):
        make_env("browsergym", {"task": "nowhere.1"})


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("browsergym"), reason="needs browsergym-miniwob")
def test_its_miniwob_tasks_are_solved_and_failed(monkeypatch):
    pages = Path(find_spec("miniwob").origin).with_name("html") / "miniwob"
    monkeypatch.setenv("MINIWOB_URL", f"{pages.as_uri()}/")
    with closing(make_env("browsergym", {"settle": 0.1})) as wrapper:
        env = wrapper._env

        def do(command):
            return wrapper.step(Action(command=command), last=False).ending

        word = wrapper.reset(live(seed=1, task="miniwob.enter-text"), False).observation.text.split('"')[1]
        commands = [env.click_command("#tt"), Command("type", {"text": word}), env.click_command("#subbtn")]
        assert list(map(do, commands)) == [None, None, "success"]
        first = wrapper.reset(live(seed=1), False)
        assert (first.observation.text, do(Command("finish"))) == ("Click the button.", "failure")
        assert wrapper.reset(live(seed=1), False).state == first.state
        assert do(env.click_command("#subbtn")) == "success"
