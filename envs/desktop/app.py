"""A Tk window with one button. It answers each line on standard input with its state, after a seed moves the button."""

import json
import random
import sys
import tkinter

SIDE = 128
COLOURS = ("firebrick", "dark green", "navy", "purple", "saddle brown")


class App(tkinter.Tk):
    def __init__(self) -> None:
        super().__init__()
        self.geometry(f"{SIDE}x{SIDE}+0+0")
        self.configure(background="white")
        self.button, self.pressed = tkinter.Button(self), False

    def arrange(self, seed: int) -> None:
        chance = random.Random(seed)
        width, height, colour = chance.randint(36, 52), chance.randint(36, 52), chance.choice(COLOURS)
        self.button.destroy()
        self.pressed = False
        self.button = tkinter.Button(self, text="OK", command=self.press, fg="white", bg=colour)
        self.button.configure(activeforeground="white", activebackground=colour)  # the same under the pointer
        x, y = chance.randint(0, SIDE - width), chance.randint(0, SIDE - height)
        self.button.place(x=x, y=y, width=width, height=height)

    def press(self) -> None:
        self.pressed = True

    def answer(self, *_: object) -> None:
        if not (line := sys.stdin.readline()):
            sys.exit()
        self.update()  # handles every click so far
        if line.strip():
            self.arrange(int(line))
        self.update()  # and draws
        self.winfo_pointerxy()  # a round trip, after which the X server has drawn it too
        x, y = self.button.winfo_x(), self.button.winfo_y()
        box = [x, y, x + self.button.winfo_width() - 1, y + self.button.winfo_height() - 1]
        print(json.dumps({"box": box, "pressed": self.pressed}), flush=True)


if __name__ == "__main__":
    app = App()
    app.tk.createfilehandler(sys.stdin, tkinter.READABLE, app.answer)
    app.mainloop()
