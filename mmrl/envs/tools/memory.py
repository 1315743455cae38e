"""The tool `memory`: notes that last for an episode, also once their turns have left the context."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from mmrl.envs.tools.definition import tool
from mmrl.errors import InvalidAction


@dataclass
class Memory:
    """A store of notes by key, which the policy adds to, updates and deletes from (Memory-R1, Yan et al. 2025)."""

    characters: Annotated[int, Field(ge=1, le=7000)] = 4000
    """The most that the notes hold together, with their keys."""

    def __post_init__(self) -> None:
        self._notes: dict[str, str] = {}

    @tool
    def remember(self, key: str, text: str) -> str:
        """Keep a note under a key, in place of any that is there."""
        notes = self._notes | {key: text}
        if len(_listed(notes)) > self.characters:
            raise InvalidAction(f"The notes may hold {self.characters} characters. Shorten or forget some.")
        self._notes = notes
        return "Kept."

    @tool
    def recall(self, key: str = "") -> str:
        """Read the note under a key, or without a key all notes."""
        return self._notes[self._known(key)] if key else _listed(self._notes) or "There are no notes."

    @tool
    def forget(self, key: str) -> str:
        """Delete the note under a key."""
        del self._notes[self._known(key)]
        return "Deleted."

    def _known(self, key: str) -> str:
        if key not in self._notes:
            raise InvalidAction(f"There is no such note. The keys are: {', '.join(self._notes) or 'none'}.")
        return key


def _listed(notes: dict[str, str]) -> str:
    return "\n".join(f"{key}: {text}" for key, text in notes.items())
