"""What each family is given of a video."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from mmrl.errors import InputError
from mmrl.modalities.image import image_size
from mmrl.models.feature_cache import media_digest
from mmrl.models.renderer import PromptRenderer
from mmrl.rollout.exchange import Exchange
from mmrl.runs.state import read_state, write_state
from mmrl.types import Episode, Image, Observation, Step, Task, Text, Video
from tests.support.policies import configure, gradient, make_groups, make_policy, relative_error, sample
from tests.support.rollouts import scripted
from tests.support.rows import picture
from tests.support.tiny_models import DENSE
from tests.support.videos import number_of, write_video

MAIN = ("smolvlm", "qwen2_5_vl", "qwen3_vl")
SMALL = {"data.max_pixels": 128**2}
ZOOMING = {"video.max_pixels": 96**2, "video.zoom_pixels": 128**2}


def clip(*colours, size=(90, 60), **timing):
    return Video(tuple(Image(picture(colour, size, seed)) for seed, colour in enumerate(colours)), **timing)


def about(*media):
    return Observation((*media, Text("What happens?")))


def renderer_of(model, **video):
    return PromptRenderer.without_weights(
        configure(model, SMALL | {f"video.{key}": value for key, value in video.items()})
    )


def mixed_prompts():
    """Clips of one, three and six frames, one beside an image, one that is also zoomed, and one that starts late."""
    large = clip("red", size=(128, 112))
    return [
        about(large, replace(large, zoomed=True)),
        about(clip("red", "blue", "red", size=(60, 100)), Image(picture("blue", (70, 40)))),
        about(clip(*["blue", "red"] * 3, times=(10, 10.1, 10.2, 13, 17, 18))),
    ]


@pytest.mark.parametrize("family", [*(name for name in DENSE if name != "gemma4"), "gemma4_moe"])
def test_the_shared_path_equals_the_plain_one_on_videos(tiny, family):
    policy = make_policy(tiny(family), SMALL | ZOOMING | {"model.connector": "full", "video.frames": 8})
    groups = make_groups(policy, mixed_prompts())
    steps = [episode.steps[0] for group in groups for episode in group.episodes]
    shared = policy.log_probs(steps).detach(), gradient(policy, groups)[0]
    sampled = sample(policy, mixed_prompts()[2])
    policy.share_context(False)
    assert (shared[0] - policy.log_probs(steps)).abs().max() < 1e-4
    assert relative_error(shared[1], gradient(policy, groups)[0]) < 1e-4
    assert policy.log_probs(sampled).tolist() == pytest.approx([p for s in sampled for p in s.log_probs], abs=1e-4)


@pytest.mark.parametrize("family", [*MAIN, "gemma4_moe", "glm4v", "glm46v"])
@pytest.mark.parametrize("zoomed", [False, True])
def test_a_video_is_given_as_transformers_own_processor_would(tiny, family, zoomed):
    # These sizes need no resizing.
    sizes = {"smolvlm": (64, 64), "qwen3_vl": (128, 96), "gemma4_moe": (120, 84) if zoomed else (60, 42)}
    size, times = sizes.get(family, (112, 84)), (0, 2, 4, 6)
    video = clip("red", "blue", "blue", "red", size=size, times=times, zoomed=zoomed)
    limits = ZOOMING | {"video.max_pixels": 32**2} if zoomed else {}
    policy = make_policy(tiny(family), SMALL | limits | {"video.frames": 4})
    context = policy.renderer.start(about(video))
    processor, action = policy.family.processor, policy.dummy_action(context, 5, seed=0)

    marks = {"qwen": "<|vision_start|>{}<|vision_end|>", "glm4": "<|begin_of_video|>{}<|end_of_video|>"}
    marker = marks.get(family[:4], "{}").format(processor.video_token)
    chat = [{"role": "user", "content": [{"type": "text", "text": marker + "What happens?"}]}]
    pixels = np.stack([np.asarray(frame.source) for frame in video.source])
    facts = VideoMetadata(total_num_frames=8, fps=1, duration=8, frames_indices=list(times))
    inputs = processor(
        text=[processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)],
        videos=[[pixels]] if family == "smolvlm" else [pixels],
        video_metadata=[facts],
        do_sample_frames=False,
        do_resize=False,
        return_tensors="pt",
        **({"max_soft_tokens": 280} if zoomed and family == "gemma4_moe" else {}),
    )
    assert processor.decode(context.tokens) == processor.decode(inputs["input_ids"][0])

    found = policy.log_probs([Step(context, action)])
    policy.share_context(False)
    answer = torch.tensor([action.tokens])
    for name, more in {"input_ids": answer, "attention_mask": answer**0, "mm_token_type_ids": 0 * answer}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], more], dim=1)
    hidden = policy.family.backbone(**inputs.to(policy.device)).last_hidden_state[0, -6:-1]
    places = torch.arange(5, device=policy.device)
    expected = policy.head.distribution(hidden, places)[places, answer[0]]
    assert (found - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", [*MAIN, "qwen2_vl", "qwen3_5", "gemma3", "gemma4", "glm46v"])
def test_the_model_sees_the_frames_their_order_and_their_times(tiny, family):
    policy = make_policy(tiny(family), SMALL | {"video.frames": 6}, shared=family in MAIN)
    frames, steady = clip(*["red"] * 3, *["blue"] * 3).source, (0, 1, 2, 3, 4, 5)
    videos = [
        Video(frames, times=steady),
        Video(frames[::-1], times=steady),
        Video(frames, times=(0, 0.2, 0.4, 3, 4, 5)),
        Video(frames, times=tuple(time + 20 for time in steady)),
    ]
    contexts = [policy.renderer.start(about(video)) for video in videos]
    action = policy.dummy_action(contexts[0], 6, seed=0)
    first, *others = (policy.log_probs([Step(context, action)]) for context in contexts)
    assert all((other - first).abs().max() > 1e-3 for other in others)


def test_true_times_reach_the_prompt_and_the_reward(tiny, tmp_path):
    times = [n / 30 for n in range(30)] + [1 + n / 5 for n in range(16)]
    video = Video(write_video(tmp_path / "slowing.mp4", len(times), fps=30, times=times), span=(0.5, 4))
    renderer = renderer_of(tiny(), fps=1)
    context = renderer.start(about(video))
    episode = Episode(Task("a", about(video)), [Step(context, renderer.write("2"))])
    assert episode.frame_times == pytest.approx([0.5, 1.4, 2.4, 3.4])
    assert [times[number_of(media.image)] for media in context.media] == pytest.approx(episode.frame_times)
    assert "Frame from 00:01.4:" in renderer.decode(context.tokens)


@pytest.mark.parametrize(
    ("settings", "frames"),
    [({}, 6), ({"frames": 4}, 4), ({"fps": 4}, 12), ({"fps": 4, "frames": 10}, 10), ({"frames": 99}, 30)],
)
def test_frames_are_chosen_by_count_or_rate(tiny, tmp_path, settings, frames):
    video = Video(write_video(tmp_path / "three_seconds.mp4"))
    assert len(renderer_of(tiny(), **settings).start(about(video)).media) == frames


@pytest.mark.parametrize("family", MAIN)
def test_a_video_keeps_to_its_budget_and_still_spans_its_time(tiny, tmp_path, family):
    video = Video(write_video(tmp_path / "wide.mp4", size=(320, 160)))
    media = renderer_of(tiny(family), fps=10, max_tokens=40).start(about(video)).media
    assert 20 < sum(len(own.slots) for own in media) <= 40
    assert (media[0].times[0], media[-1].times[-1]) == pytest.approx((0, 2.9))
    with pytest.raises(InputError, match=r"video\.max_tokens is 1\."):
        renderer_of(tiny(family), max_tokens=1).start(about(video))


def test_smaller_frames_cost_qwen_fewer_tokens_and_frames_of_other_sizes_fit_in(tiny):
    video = Video((Image(picture("red", (200, 200))), Image(picture("blue", (50, 300)))))
    sizes = [len(renderer_of(tiny("qwen3_vl"), max_pixels=p).start(about(video)).media[0].slots) for p in (None, 64**2)]
    assert sizes == [16, 4]
    assert len(sample(make_policy(tiny("qwen3_vl"), SMALL), about(video))) == 4


def test_the_tool_returns_sharper_frames_than_the_prompt_has(tiny, tmp_path):
    limits = {"video.max_pixels": 64**2, "video.zoom_pixels": 256**2, "video.max_tokens": 32}
    config = configure(tiny("qwen3_vl"), SMALL | limits | {"tools": ["frames"], "video.fps": 4, "env.workers": 1})
    task = Task("a", about(Video(write_video(tmp_path / "a.mp4", size=(256, 256)))))
    call = '<tool_call>{"name": "frames", "arguments": {"span": [1, 2], "count": 8}}</tool_call>'
    (episode,) = scripted(PromptRenderer.without_weights(config), config, task, [call, "7"])
    pairs = [(image_size(own.image.source), len(own.slots)) for own in episode.steps[-1].context.media]
    assert pairs == [((64, 64), 4)] * 6 + [((128, 128), 16)] * 2  # within data.max_pixels and video.max_tokens


def test_a_zoomed_frame_keeps_its_size_in_caches_checkpoints_and_exchanges(tiny, tmp_path):
    policy = make_policy(tiny("qwen3_vl"), SMALL | ZOOMING)
    videos = [clip(colour, size=(128, 128)) for colour in ("red", "blue")]
    contexts = [policy.renderer.start(about(own, replace(own, zoomed=True))) for own in videos]
    small, sharp = contexts[0].media
    assert (len(small.slots), len(sharp.slots)) == (9, 16)
    assert small.key != sharp.key
    assert media_digest(small) != media_digest(sharp)

    steps = [Step(context, policy.dummy_action(context, 3, seed=0)) for context in contexts]
    write_state(tmp_path, {"step": steps[0]})
    assert torch.equal(policy.log_probs([read_state(tmp_path)["step"]]), policy.log_probs(steps[:1]))

    mirrored = policy.renderer.start(about(replace(videos[1], zoomed=True), videos[1]))
    for donor in (steps[1], replace(steps[1], context=mirrored)):
        episodes = [Episode(Task(name, about()), [own]) for name, own in zip("ab", (steps[0], donor), strict=True)]
        shown = Exchange(episodes).context(contexts[0], "a", 0).media
        assert [policy.vision.features(media).shape[1] for media in shown] == [9, 16]


@pytest.mark.parametrize(
    ("video", "reason"),
    [
        ({"zoom_pixels": 256**2}, "makes no frame sharper"),
        ({"max_pixels": 64**2, "zoom_pixels": 128**2, "max_tokens": 8}, "one frame takes 16 tokens"),
    ],
)
def test_a_zoom_that_cannot_work_is_refused_before_any_call(tiny, video, reason):
    with pytest.raises(InputError, match=reason):
        renderer_of(tiny("qwen3_vl"), **video).start(about(clip("red", size=(128, 128))))


def test_shuffling_moves_the_frames_and_not_the_times(tiny, tmp_path):
    video = Video(write_video(tmp_path / "a.mp4"))
    ordered, shuffled = (renderer_of(tiny(), shuffle=shuffle).start(about(video)) for shuffle in (False, True))
    numbers = [[number_of(media.image) for media in context.media] for context in (ordered, shuffled)]
    assert shuffled.tokens == ordered.tokens
    assert sorted(numbers[1]) == numbers[0] != numbers[1]
