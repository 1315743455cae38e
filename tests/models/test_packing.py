"""Episodes that call tools: one sequence each, with what they have in common computed once."""

import random
from dataclasses import replace

import pytest

from mmrl.models.packing import PrefixTree, TokenSequence
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Action, Context, Group, Image, Media, Observation, Task, Text, Video
from tests.support.policies import configure, gradient, make_policy, relative_error, steps_of
from tests.support.rollouts import scripted
from tests.support.rows import picture

SETTINGS = {"data.max_pixels": 128**2, "model.connector": "full", "tools": ["zoom", "frames", "calculator"]}
SETTINGS |= {"tools.describe": False, "env.workers": 1, "video.frames": 2}
LEFT, RIGHT = "zoom([0, 0, 50, 50])", "zoom([50, 0, 99, 50])"
SCRIPTS = [
    [LEFT, "red"],
    [LEFT, "blue, I think"],
    [LEFT, "frames([1, 3])", "red"],
    [LEFT, "frames([1, 3])", 'calculator("1+1")', "2"],
    [RIGHT, "zoom(oops", "red"],
    ["green"],
    [RIGHT, RIGHT, RIGHT, RIGHT],
]


def tool_group(policy):
    video = Video(tuple(Image(picture("blue", (50, 40), seed)) for seed in range(4)))
    task = Task("a", Observation((Image(picture("red", (300, 200))), video, Text("Which?"))))
    episodes = scripted(policy.renderer, configure("unused", SETTINGS), task, *SCRIPTS)
    for number, episode in enumerate(episodes):
        sampled = (replace(s.action, log_probs=(0.0,) * len(s.action.tokens), version=10**6) for s in episode.steps)
        episode.steps = [replace(step, action=action) for step, action in zip(episode.steps, sampled, strict=True)]
        episode.reward = number % 3
    return Group(episodes[0].task, episodes)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4_moe"])
def test_the_shared_path_equals_the_plain_one_on_tool_calls(tiny, family):
    policy = make_policy(tiny(family), SETTINGS | {"rollout.max_new_tokens": 5})
    groups = [tool_group(policy)]
    steps = steps_of(groups)
    assert [len(episode.steps) for episode in groups[0].episodes] == list(map(len, SCRIPTS))
    assert sum(step.invalid for step in steps) == 2  # the malformed call, and the one too many

    read = []
    policy.family.language.register_forward_hook(lambda *call: read.append(call[2].last_hidden_state.shape[1]))
    found = policy.log_probs(steps).detach()
    assert read[0] <= policy.cost(steps)
    if family != "qwen3_5":  # whose template rewrites earlier turns, so that each reply is a branch
        assert policy.cost(steps) < sum(len(e.steps[-1].context.tokens) for e in groups[0].episodes)
    shared, stats = gradient(policy, groups)
    split = gradient(policy, groups, {"train.micro_batch_tokens": 300})[0]
    actions = LocalSampler(policy).sample([Request(step.context, seed) for seed, step in enumerate(steps)])
    sampled = [replace(step, action=action) for step, action in zip(steps, actions, strict=True)]

    policy.share_context(False)
    assert (found - policy.log_probs(steps)).abs().max() < 1e-4
    assert relative_error(shared, gradient(policy, groups)[0]) < 1e-4
    assert relative_error(shared, split) < 1e-4
    assert policy.log_probs(sampled).tolist() == pytest.approx([p for s in sampled for p in s.log_probs], abs=1e-4)
    moved = [episode for episode in groups[0].episodes if episode.reward != 6 / 7]
    assert stats.trained_tokens == sum(len(step.action.tokens) for e in moved for step in e.steps)  # and no result


def random_lines(rng):
    """With two tokens and two images, so that much is alike by chance."""

    def tokens(least):
        return tuple(rng.randrange(2) for _ in range(rng.randint(least, 3)))

    contexts, seqs = [Context((), tokens(1)) for _ in range(2)], []
    for _ in range(12):
        context, action = rng.choice(contexts), Action(tokens(1))
        seqs += [TokenSequence(context, action.tokens[:-1])] * (rng.random() < 0.8)
        if rng.random() < 0.6:
            before = context.tokens + action.tokens
            media = (*context.media, Media(Image(b""), rng.choice("ab"), (len(before), len(before) + 1)))
            contexts.append(Context((action, Observation(())), (*before, 9, 9, *tokens(0)), media, earlier=context))
    return seqs


def test_each_token_of_a_row_sees_exactly_what_came_before_it_in_its_line():
    for seed in range(300):
        row = PrefixTree.of(seqs := random_lines(random.Random(seed)), with_ends=seed % 2 == 1)
        content, sees, ends = [], [], {}
        for number, block in enumerate(row.blocks):
            for index, (seq, start, end) in enumerate(block.segments):
                seen = ends.get(block.parent, [])
                for token in seq.keyed[start:end]:
                    seen = [*seen, len(content)]
                    content.append(token)
                    sees.append(seen)
                ends[number, index] = seen
        assert len(content) == row.length
        for seq in seqs:
            assert sees[row.places[seq][-1]] == row.places[seq]
            assert [content[place] for place in row.places[seq]] == seq.keyed
            assert seed % 2 == 0 or ends[row.ends[seq]] == row.places[seq]
        assert all(media.slots[-1] < segment.end for segment in row.segments for media in segment.media)
