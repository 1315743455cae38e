"""The report and the demo of each kind of run, in Chromium. `MMRL_SCREENSHOTS` names a folder for pictures of them."""

import json
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import PIL.Image
import pytest

import mmrl
from mmrl.envs.chromium import origin_of, start_chromium
from mmrl.ui.demo import running_demo
from mmrl.ui.report import write_report
from tests.support.rows import read_rows
from tests.support.videos import write_video
from tests.ui import kinds
from tests.ui.kinds import MARKUP

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=25_000)
pytest.importorskip("gradio")


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return cache(lambda kind: kinds.train(kind, tiny(), tmp_path_factory.mktemp(kind)))


@contextmanager
def visiting(address):
    """Afterwards, the page must have asked nothing of any other host, and have opened no dialog."""
    playwright, browser = start_chromium(list(filter(None, [origin_of(address)])))
    try:
        page, asked, dialogs = browser.new_page(viewport={"width": 1240, "height": 900}), [], []
        page.set_default_timeout(25_000)
        page.on("request", lambda request: asked.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        yield page
        assert [url for url in asked if not url.startswith((address, "data:", "blob:"))] == []
        assert (dialogs, page.locator("img[src=x]").count()) == ([], 0)
    finally:
        browser.close()
        playwright.stop()


def photograph(page, name):
    """At a phone's width too, where the columns must stack and nothing may run off the screen."""
    for width in (390, 1240):
        page.set_viewport_size({"width": width, "height": 900})
        if width < 720 and (pair := page.locator(".pair:visible").first.locator("> div").all())[1:]:
            assert pair[0].bounding_box()["x"] == pair[1].bounding_box()["x"]
        if folder := os.environ.get("MMRL_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def press(page, name):
    page.get_by_role("button", name=name, exact=True).locator("visible=true").click()


def upload(page, file, prompt=None):
    page.get_by_role("tab", name="Your own").click()
    # Gradio draws a tab as it first opens, and sets its fields again a frame later, which undoes any input.
    expect(page.get_by_label("Prompt")).to_be_visible()
    page.evaluate("async () => { for (let n = 0; n < 3; n++) await new Promise(requestAnimationFrame) }")
    if (clear := page.get_by_role("button", name="Clear").locator("visible=true")).count():
        clear.click()
    page.locator("input[type=file]").first.set_input_files(file)
    expect(page.locator(".file-preview")).to_be_visible()
    if prompt:
        page.get_by_label("Prompt").fill(prompt)
    press(page, "Compare")


def evaluated(run, which, line=0):
    """A held-out task's prediction, before training (0) or after it (-1)."""
    return read_rows(sorted(run.glob("evals/*/predictions.jsonl"))[which])[line]


def colour_at(figure, x, y, tmp_path):
    figure.screenshot(path=tmp_path / "figure.png")
    image = PIL.Image.open(tmp_path / "figure.png").convert("RGB")
    return image.getpixel((x * image.width, y * image.height))


@pytest.mark.parametrize(
    ("kind", "drawn"),
    [
        ("image", [".box.label", ".box.said", ".box.call"]),
        ("video", [".span.label", ".span.said", "figcaption"]),
        ("gui", [".point.said", ".action"]),
        ("robot", [".moment + .moment figure", ".action"]),
    ],
)
def test_the_report_draws_examples_and_groups(trained, kind, drawn, tmp_path):
    path, verdict = write_report([trained(kind)])
    with visiting(path.as_uri()) as page:
        assert page.locator("h1").inner_text() == f"{verdict.headline}."
        photograph(page, f"report-{kind}")
        page.locator("#groups label").last.click()
        group = page.locator("#groups .panel:visible .group[open]")
        for selector in drawn:
            assert page.locator(f"#examples .panel:visible {selector}").count()
            assert group.locator(selector).count()
        assert group.locator(".advantage").count() == group.locator(".rollout:has(figure)").count() == 4
        assert page.evaluate("document.documentElement.scrollWidth") == 1240
        if kind == "image":
            assert group.locator(".prompt").inner_text() == f"Box? {MARKUP}"
            assert "<b>rows.jsonl line" in group.inner_text()
            teal = colour_at(group.locator("figure").first, 0.4, 0.4, tmp_path)
            assert teal == pytest.approx((0, 128, 128), abs=12)


def test_the_demo_draws_boxes_and_calls_and_outlives_bad_uploads(trained, tmp_path, monkeypatch):
    run = trained("image")
    monkeypatch.setenv("GRADIO_ALLOWED_PATHS", str(run))
    monkeypatch.setattr("mmrl.ui.demo.server.MOST_BYTES", 1_000_000)
    kinds.square(0).resize((400, 200)).save(good := tmp_path / "good.png")
    (tmp_path / "torn.png").write_bytes(good.read_bytes()[:200])
    (tmp_path / "<img src=x>.png").write_text("No picture.")
    (tmp_path / "<img src=x> heavy.png").write_bytes(bytes(1_000_001))
    PIL.Image.new("1", (10_000, 9_000)).save(tmp_path / "vast.png")
    with running_demo(run, {}) as address, visiting(address) as page:
        press(page, "Compare")
        expect(page.locator("#after .score")).to_contain_text(f"{evaluated(run, -1)['score']:.3g}")
        assert page.locator("#result .prompt").inner_text() == f"Box? {MARKUP}"
        assert [page.locator(f"#{side} .box.call").count() for side in ("before", "after")] == [0, 1]
        assert page.locator("#after .box.said").count() == page.locator("#before .box.label").count() == 1
        photograph(page, "demo-image")

        for name, message in [("torn", "torn.png is damaged"), ("<img src=x>", "not an image"), ("vast", "pixels")]:
            upload(page, tmp_path / f"{name}.png")
            expect(page.locator("#result .message")).to_contain_text(message)
            assert "mmrl-demo-" not in page.locator("#result").inner_text()
        page.get_by_role("button", name="Clear").locator("visible=true").click()
        page.locator("input[type=file]").first.set_input_files(tmp_path / "<img src=x> heavy.png")
        expect(page.locator("#refusal")).to_contain_text("<img src=x> heavy.png is larger than 1 MB.")
        photograph(page, "demo-refusal")
        upload(page, good)
        expect(page.locator("#after figure svg").first).to_have_attribute("viewBox", "0 0 400 200")
        assert page.locator("#result .score, #result .box.label").count() == 0
        left, top, right, bottom = json.loads(page.locator("#after .moment > .text").last.inner_text())
        assert page.locator("#after .box.said path").get_attribute("d").replace(".0", "") == (
            f"M{left:g} {top:g}H{right:g}V{bottom:g}H{left:g}Z"
        )
        photograph(page, "demo-upload")

        assert address.startswith("http://127.0.0.1:")
        assert page.evaluate("window.gradio_config.analytics_enabled") is False
        for request in (
            f"{address}gradio_api/file={run / 'config.yaml'}",
            Request(address, headers={"Host": "x.test"}),
        ):
            with pytest.raises(HTTPError, match=r"40[03]"):
                urlopen(request)


def test_the_demo_draws_spans_of_a_video(trained, tmp_path):
    run, clip = trained("video"), write_video(tmp_path / "own.mp4", 61)
    (tmp_path / "torn.mp4").write_bytes(clip.read_bytes()[:300])
    with running_demo(run, {}) as address, visiting(address) as page:
        press(page, "Compare")
        expect(page.locator("#after .single > .text")).to_have_text(evaluated(run, -1)["response"])
        assert (page.locator("#after .span").count(), page.locator("#after figure").count()) == (2, 3)
        photograph(page, "demo-video")
        upload(page, tmp_path / "torn.mp4")
        expect(page.locator("#result .message")).to_contain_text("torn.mp4")
        upload(page, clip)
        expect(page.locator("#after figcaption").last).to_have_text("6.0 s")


def test_the_demo_steps_through_a_gui_episode_and_acts_on_an_upload(trained, tmp_path):
    run = trained("gui")
    kinds.square(0).save(tmp_path / "screen.png")
    with running_demo(run, {"env.name": kinds.SCREEN}) as address, visiting(address) as page:
        press(page, "Compare")
        expect(page.locator("#before .now .eyebrow")).to_have_text("End")
        steps = evaluated(run, -1)["steps"]
        assert page.locator("#after li").count() == len(steps)
        press(page, "Back")
        expect(page.locator("#before .now .eyebrow")).to_have_text("Step 3")
        assert page.locator("#before figure:visible").count() == page.locator("#after figure:visible").count() == 1
        press(page, "Next example")
        expect(page.locator("#result .task")).to_contain_text(evaluated(run, -1, line=1)["row"])
        expect(page.locator("#result output")).to_have_text("4 of 4")
        assert evaluated(run, -1, line=1)["ending"] != "cut_off"
        expect(page.locator("#after .now .eyebrow")).to_have_text("End")  # the screen after its last action
        assert page.locator("#after .now figure").count() == 1
        page.get_by_role("slider").fill("1")
        expect(page.locator("#after .now .eyebrow")).to_have_text("Step 1")
        point = page.locator("#after .now .point.said circle").first
        assert [float(point.get_attribute(axis)) for axis in ("cx", "cy")] == steps[0]["command"]["arguments"]["point"]
        photograph(page, "demo-gui")
        upload(page, tmp_path / "screen.png", "Press the button twice.")
        expect(page.locator("#after figure svg").first).to_have_attribute("viewBox", "0 0 100 100")


def test_the_demo_plays_a_robot_as_its_evaluations_did(trained):
    run = trained("robot")
    with running_demo(run, {}) as address, visiting(address) as page:
        press(page, "Compare")
        expect(page.locator("#before .now .eyebrow")).to_have_text("End")
        for side, which in (("before", 0), ("after", -1)):
            shown = [float(value) for line in page.locator(f"#{side} li").all_inner_texts() for value in line.split()]
            moves = [value for step in evaluated(run, which)["steps"] for value in step["moves"][0]]
            assert shown == pytest.approx(moves, abs=0.006)
        page.locator("#after li").nth(2).click()
        press(page, "Forward")
        expect(page.locator("#before .now .eyebrow")).to_have_text("Step 4")
        assert page.get_by_role("tab", name="Your own").count() == 0
        photograph(page, "demo-robot")
        press(page, "Play")
        expect(page.locator("#after .now .eyebrow")).to_have_text("End")


def test_the_demo_of_an_export_answers_alone_and_says_what_it_lacks(trained, tmp_path):
    run = trained("video")
    mmrl.export(run, tmp_path / "export", checkpoint="last")
    rows = {"data.eval": str(run.with_name("rows.jsonl")), "data.verifier": "temporal_iou"}
    with running_demo(tmp_path / "export", rows) as address, visiting(address) as page:
        press(page, "Compare")
        expect(page.locator("#after .side")).to_contain_text("The model")
        assert page.locator("#before").count() == 0
        photograph(page, "demo-export")
        page.get_by_role("listbox").or_(page.get_by_role("combobox")).first.click()
        page.get_by_role("option").last.click()
        expect(page.locator("#result")).to_have_text("Press Compare.")
        page.get_by_role("tab", name="Your own").click()
        press(page, "Compare")
        expect(page.locator("#result .message")).to_contain_text("No file was uploaded")


def test_both_pages_show_a_recorded_episode(trained):
    run = trained("recorded")
    with visiting(write_report([run])[0].as_uri()) as page:
        assert page.locator("#examples .panel:visible .box.label").count()
        photograph(page, "report-recorded")
    with running_demo(run, {}) as address, visiting(address) as page:
        press(page, "Compare")
        expect(page.locator("#after .now .eyebrow")).to_have_text("Step 2")
        assert page.locator("#after .now .box.label").count() == 1
        photograph(page, "demo-recorded")
