"""What mmrl must know about the to-do list: how to reset it, how to tell success, and a way to solve it."""

import json

import mmrl


class TodoList(mmrl.WebApp):
    def setup(self, task: mmrl.Task) -> None:
        self.page.request.post(f"{self.instance}/clear")

    def success(self, task: mmrl.Task) -> bool:
        return json.loads(self.page.request.get(f"{self.instance}/items").text()) == [task.columns["item"]]

    def expert(self) -> mmrl.Command:
        if self.page.input_value("input"):
            return self.click_command("button")
        if self.page.locator("input:focus").count():
            return mmrl.Command("type", {"text": self.task.columns["item"]})
        return self.click_command("input")
