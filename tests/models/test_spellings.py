"""How Gemma 4 and GLM-V spell thoughts, calls and boxes, compared with what their real chat templates render."""

from dataclasses import replace
from functools import cache

import pytest
import transformers as hf

from mmrl.errors import InputError, InvalidAction
from mmrl.models.families.gemma4_markup import Gemma4Markup
from mmrl.models.renderer import PromptRenderer
from mmrl.syntax.calls import read_call
from mmrl.syntax.coordinates import Frame, find_shapes, write_shapes
from mmrl.syntax.thoughts import mode_of, outside_thought
from mmrl.types import Command, Observation, Text, Tool
from tests.support.policies import ask, configure
from tests.support.real_templates import real_template
from tests.support.rows import picture
from tests.support.thinking import with_template

TEMPLATES = [
    ("gemma4_v5", False, "none"),
    ("gemma4_v5", True, "none"),
    ("gemma4_v10", False, "closed"),
    ("gemma4_v10", True, "none"),
    ("glm-4.5v", False, "closed"),
    ("glm-4.5v", True, "none"),
]
QUESTION = {"role": "user", "content": "Colour?"}
PARAMETERS = {"type": "object", "properties": {"at": {"type": "array"}, "words": {"type": "string"}}}
FIND = Tool("find", "Finds words.", PARAMETERS, (), "", 1.0)
CALL = Command("find", {"at": [1, 2.5, True], "words": 'a {b:"c", d:1}\n\\ é'})


@pytest.fixture(scope="module")
def renderer_for(tiny, tmp_path_factory):
    @cache
    def renderer(name, thinks=None):
        base = tiny("gemma4" if name.startswith("gemma4") else "glm4v")
        folder = with_template(base, tmp_path_factory.mktemp(name) / "model", real_template(name))
        options = {} if thinks is None else {"enable_thinking": thinks}
        return PromptRenderer.without_weights(configure(folder, {"model.chat_template_kwargs": options}))

    return renderer


def shown(renderer, tokens):
    return renderer._tokenizer.decode(tokens)


def rendered(renderer, chat, **options):
    return renderer._processor.apply_chat_template(
        chat, add_generation_prompt=True, **renderer.template.options, **options
    )


def worked(name, thinks, said):
    thought = "<think>\nWarm.\n</think>" if name.startswith("gemma4") else "<think>Warm.</think>\n"
    return thought * thinks + said


@pytest.mark.parametrize(("name", "thinks", "mode"), TEMPLATES)
def test_later_turns_are_what_the_template_renders(renderer_for, name, thinks, mode):
    renderer = renderer_for(name, thinks)
    context, chat = renderer.start(ask("Colour?")), [QUESTION]
    for text in (worked(name, thinks, "red"), "red"):
        assert mode_of(context.begun) == mode
        action = renderer.write(text, context)
        assert action.text == text
        assert outside_thought(renderer.response(context, action.tokens)).strip() == "red"
        context = renderer.extend(context, action, ask("Colour?"))
        chat += [{"role": "assistant", "content": "red"}, QUESTION]
        assert shown(renderer, context.tokens) == rendered(renderer, chat)
    given = renderer.start(ask("Colour?"), Observation((Text(worked(name, True, "red")),), "assistant"), ask("Colour?"))
    assert shown(renderer, given.tokens) == rendered(renderer, chat[:3])


@pytest.mark.parametrize(("name", "thinks", "mode"), TEMPLATES)
def test_a_call_and_its_result_are_what_the_template_renders(renderer_for, name, thinks, mode):
    renderer = renderer_for(name, thinks)
    context = renderer.start(ask("Colour?"), tools=[FIND])
    action = renderer.write(worked(name, thinks, renderer.tool_syntax.write(CALL, FIND)), context)
    assert replace(read_call(renderer.response(context, action.tokens), [FIND]), thought="") == CALL
    assert shown(renderer, action.tokens[-1:]) in ("<|tool_response>", "<|observation|>")

    result = Observation((Text("Found."),), "tool")
    after = renderer.extend(context, replace(action, command=CALL), result)
    call = {"type": "function", "function": {"name": "find", "arguments": CALL.arguments}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Warm." * thinks}
    chat = [QUESTION, reply, {"role": "tool", "content": "Found."}]
    tool = {"type": "function", "function": {"name": "find", "description": FIND.description, "parameters": PARAMETERS}}
    assert shown(renderer, after.tokens) == rendered(renderer, chat, tools=[tool])
    if name.startswith("gemma4"):  # its turn goes on after the result
        assert mode_of(after.begun) == ("open" if thinks else "none")
    with_image = replace(ask("Found.", picture()), role="tool")
    if name.startswith("gemma4"):
        assert len(renderer.extend(context, action, with_image).media) == 1
    else:
        with pytest.raises(InputError, match="chat template shows 0 of a turn's 1 images"):
            renderer.extend(context, action, with_image)


@pytest.mark.parametrize(
    ("sampled", "response"),
    [
        ("<|channel>thought\nWarm.<channel|>red<turn|>", "<think>\nWarm.</think>red"),
        ("<|channel>thought\nIt is \\boxed{4}, or", "<think>\nIt is \\boxed{4}, or"),
    ],
)
def test_gemmas_thought_channel_is_read_as_a_thought(renderer_for, sampled, response):
    renderer = renderer_for("gemma4_v5", True)
    assert renderer.response(renderer.start(ask("?")), renderer._tokenizer.encode(sampled)) == response


def test_a_begun_thought_is_in_gemmas_own_tokens(renderer_for):
    renderer = renderer_for("gemma4_v10", False)
    context = renderer.start(ask("Use <think>."), reply_start="<think>Hm")
    assert shown(renderer, context.tokens).endswith("Use <think>.<turn|>\n<|turn>model\n<|channel>thought\nHm")
    assert shown(renderer, renderer.write("<think>Hm.</think>red", context).tokens) == ".<channel|>red<turn|>"


@pytest.mark.parametrize("call", ['call:find{words:<|"|>cut', "call:find{words:bare}<tool_call|>", "find<tool_call|>"])
def test_a_malformed_gemma_call_is_an_invalid_action(call):
    with pytest.raises(InvalidAction):
        read_call(Gemma4Markup().to_standard(f"<|tool_call>{call}"), [FIND])


def test_the_first_glm_template_is_given_no_list_to_print(renderer_for):
    renderer, chat = renderer_for("glm-4.1v-thinking"), [QUESTION, {"role": "assistant", "content": "red"}, QUESTION]
    context = renderer.start(Observation((Text("Be brief."),), "system"), ask("Colour?"))
    context = renderer.extend(context, renderer.write("red", context), ask("Colour?"))
    assert shown(renderer, context.tokens) == rendered(renderer, [{"role": "system", "content": "Be brief."}, *chat])


@pytest.mark.parametrize("special", [False, True])
def test_an_answer_keeps_the_closing_tag_that_stopped_it(tiny, tmp_path, special):
    folder = with_template(tiny("glm4v"), tmp_path / "model", real_template("glm-4.1v-thinking"))
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<answer>", "</answer>"], special_tokens=special)
    tokenizer.save_pretrained(folder)
    renderer, tokens = PromptRenderer.without_weights(configure(folder)), tokenizer.encode("<answer>red</answer>")
    renderer._family.model.generation_config.eos_token_id = tokens[-1]
    renderer = PromptRenderer(renderer._vision, configure(folder))
    assert renderer.response(renderer.start(ask("?")), tokens) == "<answer>red</answer>"


def test_gemmas_box_2d_begins_with_y_and_nothing_else_does(renderer_for):
    renderer = renderer_for("gemma4_v5", False)
    context = renderer.start(ask("Where?", picture("red", (1600, 400))))
    ours = '[{"box_2d": [400, 40, 800, 300], "label": "cat"}, {"bbox_2d": [400, 40, 800, 300]}] at [160, 200]'
    theirs = '[{"box_2d": [100, 250, 750, 500], "label": "cat"}, {"bbox_2d": [250, 100, 500, 750]}] at [100, 500]'
    assert renderer.to_model(context, ours, spatial=True) == theirs
    assert renderer.to_pixels(context, theirs) == ours
    assert Frame(y_first=True).to_pixels("box_2d=[[1,2,3,4], [5, 6, 7, 8]]") == "box_2d=[[2,1,4,3], [6, 5, 8, 7]]"


@pytest.mark.parametrize(
    ("syntax", "label", "spelled"),
    [
        ("glm", "[[1, 2, 3, 4], [5, 6, 7, 8]]", "<|begin_of_box|>[[1,2,3,4],[5,6,7,8]]<|end_of_box|>"),
        ("glm", "cat: [1, 2, 3, 4]", '<|begin_of_box|>[{"bbox_2d": [1, 2, 3, 4], "label": "cat"}]<|end_of_box|>'),
        ("gemma4", "cat: [1, 2, 3, 4]", '[{"box_2d": [1, 2, 3, 4], "label": "cat"}]'),
        ("gemma4", "[1, 2]", '[{"x": 1, "y": 2}]'),
    ],
)
def test_a_label_is_spelled_as_the_family_does_and_read_back(syntax, label, spelled):
    assert write_shapes(label, syntax) == spelled
    assert [(s.values, s.label) for s in find_shapes(spelled)] == [(s.values, s.label) for s in find_shapes(label)]
