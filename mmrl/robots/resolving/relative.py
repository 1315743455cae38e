"""Decides which values of a move the policy writes as offsets from the robot's state."""

from mmrl.config.robot import RobotConfig
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.robots.policy.checkpoints import VlaCheckpoint, loading
from mmrl.robots.policy.conventions import recorded_relative_actions

_TWO_ARMS = 14  # values in a move


def relative_actions(checkpoint: VlaCheckpoint | None, robot: RobotConfig, size: int, state_size: int) -> list[int]:
    """Those that `robot.relative_actions` lists, or else the checkpoint's, of a move's `size` values."""
    chosen = None if robot.relative_actions is None else sorted(robot.relative_actions)
    relative = _agreed(checkpoint, robot, chosen, size) if checkpoint else chosen or []
    given = state_size if robot.proprioception is None else len(robot.proprioception)
    if max(relative, default=-1) >= min(size, given):
        raise InputError(
            f"robot.relative_actions: value {max(relative)} of a move is to be an offset from that value of the state, "
            f"counting from 0, but a move has {size} and the policy's state {given}. See robot.proprioception."
        )
    if size - 1 in relative and robot.gripper != "continuous":
        raise InputError(f"robot.relative_actions: a gripper that is {robot.gripper} has no offset. Leave it out.")
    if relative:
        log.info(f"The values {relative} of each move are relative to the state at its chunk's start.")
    return relative


def _agreed(checkpoint: VlaCheckpoint, robot: RobotConfig, chosen: list[int] | None, size: int) -> list[int]:
    with loading(checkpoint.name):
        recorded = recorded_relative_actions(checkpoint, size)
    is_refitted = robot.statistics in ("demonstrations", "bounds")
    if recorded is None and chosen is None and not (is_refitted and checkpoint.layout == "lerobot"):
        raise InputError(
            f"model.name: {checkpoint.name} does not say which values of a move it writes relative to the robot's "
            "state (openpi's extra_delta_transform). List them in robot.relative_actions, or set that to []. openpi's "
            "recipes have 0 to 5 for π0 on LIBERO, 0 to 6 for DROID's joint positions, none for its velocities, and "
            "all but the grippers for ALOHA."
        )
    if None not in (recorded, chosen) and recorded != chosen and robot.statistics == "auto":
        raise InputError(
            f"robot.relative_actions is {chosen}, and the statistics of {checkpoint.name} are for {recorded}. "
            "Unset it, or fit the policy anew with robot.statistics=demonstrations."
        )
    may_be_adapted = checkpoint.trained_in_openpi and size >= _TWO_ARMS and not is_refitted
    if may_be_adapted and "adapt_to_pi_aloha" not in checkpoint.config:
        raise InputError(
            f"model.name: openpi converts the joints and grippers of two arms by default (adapt_to_pi), and mmrl does "
            f"not. If {checkpoint.name} was trained without that, set model.trained_with.adapt_to_pi_aloha=false."
        )
    return (recorded or []) if chosen is None else chosen
