"""Plays some episodes with no model, to find an environment's faults before any weights are loaded."""

from collections.abc import Sequence

from mmrl.errors import InputError, Problem, RunError
from mmrl.rewards.scoring import Scorer
from mmrl.rollout.player import Play, Player
from mmrl.seeds import sample
from mmrl.types import Action, Command, Episode, Task

BEGUN = 8  # tasks, unless all are
PLAYED = 2  # of those, to the end
_JUNK = "I do not know."  # as an untrained model would write


def try_episodes(
    tasks: Sequence[Task], scorer: Scorer | None, player: Player, thorough: bool
) -> tuple[list[Episode], list[Problem]]:
    """Episodes, which are lost where their task is at fault, and warnings.

    `thorough` begins every task but those that are only a seed.
    """
    if not tasks:
        return [], []
    drawn, most = set(sample(tasks, BEGUN, "episodes")), player.worlds.config.max_steps
    chosen = [task for task in tasks if task in drawn or (thorough and task.columns.keys() - {"id", "seed"})]
    plays = [Play(Episode(task), most if index < PLAYED else 1, expert=index == 0) for index, task in enumerate(chosen)]
    again = Play(Episode(chosen[0]), limit=1)
    try:
        for batch in (plays, [again]):
            player.play([[play] for play in batch], lambda ready: list(map(_any_action, ready)), quiet=True)
    except RunError as error:
        raise InputError(str(error)) from None
    episodes, doubts = [play.episode for play in plays], []
    if scorer:
        scorer.apply(episodes[:PLAYED])
    if episodes[0].steps and again.episode.steps and episodes[0].steps[0].state != again.episode.steps[0].state:
        advice = "Make reset depend on the task and its seed alone, and keep clocks off the screen."
        doubts.append(chosen[0].problem(f"it starts differently the second time. {advice}", "warning"))
    for task in [task for task in tasks if len(task.recording) > most][:1]:
        doubts.append(task.problem(f"it has {len(task.recording)} steps, and env.max_steps is {most}.", "warning"))
    return episodes, doubts


def _any_action(play: Play) -> Action | str:
    """The expert's where it was asked for. Or else junk, and on a screen also clicks."""
    transcript = play.transcript
    if play.seen.hint is not None:
        return play.written(play.seen.hint)
    if transcript.screen and play.turn % 2 and "click" in transcript.interface.actions:
        return play.written(Command("click", {"point": [side / 2 for side in transcript.screen.size]}))
    return transcript.interface.encoder.write(_JUNK)
