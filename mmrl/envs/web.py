"""Your own web app, in Chromium."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from mmrl.envs.base import Transition
from mmrl.envs.browser import BrowserEnv
from mmrl.envs.chromium import checked_origins, origin_of
from mmrl.errors import InputError
from mmrl.syntax.commands import DESKTOP_ACTIONS, is_built_in
from mmrl.text_files import read_text
from mmrl.types import Action, Command, Task

if TYPE_CHECKING:
    from playwright.sync_api import Request

LOADING_SECONDS = 30
BLOCKED = "That leads outside the app, so it was not opened."


class WebApp(BrowserEnv):
    """Tasks in a web app. Rows give a `prompt`, a starting `url` and a `success` selector. Subclass it for hooks.

    In them, `self.page` is Playwright's page, and `self.instance` the app's address, which no other episode is using.
    The page is still blank in `setup`.
    """

    actions = {**DESKTOP_ACTIONS, "button": {"button": "back|enter"}}  # noqa: RUF012

    def __init__(
        self,
        instance: str | None = None,
        origins: Sequence[str] = (),
        login: str | None = None,
        viewport: Sequence[int] = (1280, 720),
        scale: float = 1,
        settle: float = 0.3,
    ) -> None:
        """`origins` may be reached beside the instance's own. `login` is a file of Playwright's storage state.

        `settle` is the seconds that a page is given after it loads, and after each action.
        """
        if instance is None:
            raise InputError("list the app's addresses, as in 'env.instances=[http://localhost:8000]'.")
        self._origins = checked_origins(instance) + checked_origins(origins)
        self.instance = instance.rstrip("/")
        self._login = _read_login(login) if login else None
        super().__init__(self._origins, viewport, scale, settle)

    def success(self, task: Task) -> bool:
        if not (selector := task.columns.get("success")) and task.answer is None:
            raise InputError("the row has no `success` selector and no `answer`. Add one, or override WebApp.success.")
        return bool(selector) and self.page.locator(str(selector)).filter(visible=True).count() > 0

    def perform(self, command: Command) -> None:
        from playwright.sync_api import Error

        if command.name != "button" or not is_built_in("button", self.actions):
            super().perform(command)
        elif command["button"] == "back":
            with suppress(Error):  # the last page may be one that was blocked, which `_stay_inside` undoes
                self.page.go_back(wait_until="commit")
        else:
            super().perform(Command("key", {"key": command["button"]}))

    def _start(self, task: Task) -> None:
        self.page = self._new_page(storage_state=self._login)
        self.page.context.on("dialog", lambda dialog: dialog.accept())
        self._loading: set[Request] = set()
        self.page.context.on("request", lambda sent: self._loading.update([sent] * sent.is_navigation_request()))
        self.page.context.on("requestfinished", lambda sent: self._loading.discard(sent))
        self.page.context.on("requestfailed", lambda sent: self._loading.discard(sent))
        url = urljoin(f"{self.instance}/", str(task.columns.get("url") or "").strip())
        if origin_of(url) not in self._origins:
            raise InputError(f"its url, {url}, is outside {', '.join(self._origins)}. Give a path, or list its origin.")
        self.setup(task)
        if (response := self.page.goto(url)) and not response.ok:
            raise InputError(f"{url} answered with status {response.status}.")

    def step(self, action: Action) -> Transition:
        assert action.command is not None
        before = self.page.url
        self.perform(action.command)
        self._wait()
        stayed = self._stay_inside(before)
        outcome = self._outcome(action.command)
        return outcome if stayed or outcome.ending else Transition([outcome.observation, BLOCKED])

    def end_episode(self) -> None:
        try:
            self.teardown(self.task)
        finally:
            self.page.context.close()

    def _wait(self) -> None:
        from playwright.sync_api import Error

        context, until = self.page.context, time.monotonic() + LOADING_SECONDS
        try:
            self.page.wait_for_timeout(1000 * self._pause)
            while self._loading and time.monotonic() < until:  # until it is answered, the old page counts as loaded
                self.page.wait_for_timeout(50)
                if not self._loading:
                    self.page.wait_for_timeout(1000 * self._pause)
            self._loading.clear()
            context.pages[-1].wait_for_load_state()
        except Error:
            if not (self.page.is_closed() and context.pages):  # a pop-up may close itself
                raise

    def _stay_inside(self, before: str) -> bool:
        """Follows the newest tab. Chromium has refused whatever lay outside, so only its error page is undone."""
        pages = self.page.context.pages
        strays = [page for page in pages[1:] if origin_of(page.url) not in self._origins]
        for page in strays:
            page.close()
        self.page = self.page.context.pages[-1]
        if origin_of(self.page.url) in self._origins:
            return not strays
        self.page.goto(before)
        self._wait()
        return False


def _read_login(path: str) -> object:
    try:
        state = json.loads(read_text(Path(path)))
    except ValueError as error:
        raise InputError(f"the login {path} cannot be read: {error}") from None
    if not isinstance(state, dict) or state.keys().isdisjoint(("cookies", "origins")):
        raise InputError(f"{path} is no saved login. Make one with `playwright open --save-storage={path} URL`.")
    return state
