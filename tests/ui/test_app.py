"""The app in a real browser: on the tiny model for every tab, and on a real SmolVLM for the main path."""

import csv
import json
import re
import shutil
import zipfile
from xml.etree import ElementTree

import pytest
from browser import (
    caption,
    choose,
    in_use,
    letters_of,
    mounted,
    open_tab,
    running_app,
    settled,
    shorten,
    slide,
    unfold,
    upload,
    visit,
)
from PIL import Image
from playwright.sync_api import expect

import hime_core as hime
from hime_core.common.defaults import PROMPT
from hime_core.engine.arms import answer
from hime_core.engine.values import PhotoPrompt
from hime_core.evaluation.results import shipped_results
from hime_core.objects.vocabulary import coco_vocabulary
from hime_ui.page.examples import PATHS

TOKENS = 24


@pytest.fixture
def page(browser, tiny_app):
    opened = visit(browser, tiny_app)
    shorten(opened, TOKENS)
    yield opened
    opened.close()


def click(page, name):
    page.get_by_role("button", name=name).first.click()


def downloaded(page, selector):
    with page.expect_download() as download:
        page.locator(selector).first.click()
    return download.value


@pytest.mark.real
def test_the_page_opens_on_a_removed_invention_that_the_real_model_writes_again(browser):
    with running_app(HIME_DTYPE="float32") as url:
        page = visit(browser, url)
        settled(page)
        expect(page.locator("#edited .invented_removed mark").first).to_be_in_viewport()
        stored = caption(page, "original").text_content(), caption(page, "edited").text_content()
        page.locator("#original .hime-caption mark.hallucinated").first.click()
        expect(page.locator(".hime-map .peak")).to_have_count(1)
        shorten(page, 20)
        expect(page.locator("#edited .hime-cut")).to_contain_text("cut at 20 tokens")
        for side, text in zip(("original", "edited"), stored, strict=True):
            assert text.startswith(new := caption(page, side).text_content()) and len(new) > 40

        open_tab(page, "Evaluate")
        results = next(iter(shipped_results("HuggingFaceTB/SmolVLM-500M-Instruct").values()))
        expect(page.locator("#scores tr")).to_have_count(len(results.arms) + 1)
        expect(page.locator("#tradeoff .point")).to_have_count(len(results.arms))
        assert ElementTree.parse(downloaded(page, "#tradeoff .hime-save").path()).getroot().tag.endswith("svg")
        page.close()


def test_the_last_slider_position_wins_and_visitors_stay_apart(browser, tiny_app, page, vlm, profile, samples):
    other = visit(browser, tiny_app)
    shorten(other, TOKENS)
    for visitor, sample in ((page, samples[0]), (other, samples[1])):
        upload(visitor, sample.image)
    for k in (3, 1, 2, 3, 1):
        slide(page, "k", k)
        slide(other, "k", k + 1)
    for visitor, sample, k in ((page, samples[0], 1), (other, samples[1], 2)):
        for side, edit in (("edited", profile.edit(k=k)), ("published", profile.edit(paper=True)), ("original", None)):
            expected = vlm.caption(sample.image, edit=edit, max_new_tokens=TOKENS)
            expect(caption(visitor, side)).to_have_text(letters_of(expected))
    other.close()


def test_the_layer_range_cannot_be_crossed_and_can_be_dragged_on_the_plot(page):
    page.locator("#first-layer").fill("2")
    page.locator("#last-layer").fill("0")
    expect(in_use(page)).to_contain_text("layers=2:3")
    box = page.locator("#his-chart figure").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 5, box["y"] + 100, steps=3)
    page.mouse.up()
    expect(page.locator("#his-chart")).to_contain_text("layers 0 to 1")
    assert "layers 0 to 1" in "".join(
        ElementTree.parse(downloaded(page, "#his-chart .hime-save").path()).getroot().itertext()
    )
    click(page, "Put the sliders back")
    expect(page.locator("#last-layer")).to_have_value("2")


def test_typed_numbers_are_put_right_and_nothing_else_resets_the_sliders(page, tmp_path):
    number = page.locator("#k input[type=number]")
    for typed, k in (("2.6", 3), ("", 1), ("99", 4), ("-1", 1)):
        number.fill(typed)
        number.blur()
        expect(in_use(page)).to_contain_text(f" k={k} ")
        expect(number).to_have_value(str(k))
    slide(page, "k", 2)
    page.locator("#model input").click()
    page.keyboard.press("Tab")
    open_tab(page, "Calibrate")
    (tmp_path / "bad.safetensors").write_text("no profile")
    with page.expect_file_chooser() as chooser:
        click(page, "Or upload a saved profile")
    chooser.value.set_files(tmp_path / "bad.safetensors")
    expect(page.locator("#calibrate-status")).to_contain_text(re.compile(r"^\s*bad.safetensors is damaged"))
    expect(in_use(page)).to_contain_text(" k=2 ")


def test_a_decoders_caption_stands_beside_the_others_and_a_link_restores_it(browser, tiny_app, page, vlm, profile):
    page.locator("#examples button").nth(1).click()
    page.locator("#decoder input").click()
    page.get_by_role("option", name="OPERA (adapted)").click()
    expect(page.locator("#decoded h2")).to_contain_text("OPERA (adapted), 3 beams")
    settled(page)
    tokens = int(page.locator("#token-limit input[type=number]").input_value())
    (expected,) = next(answer(vlm, [PhotoPrompt(PATHS["drum"], PROMPT)], [profile.arm("opera")], tokens, 1))
    other = visit(browser, tiny_app + page.locator(".hime-link").get_attribute("href"))
    for visitor in (page, other):
        expect(caption(visitor, "decoded")).to_have_text(expected.text.replace("\0", ""))
    other.close()


def test_a_reload_and_a_link_restore_the_setting(browser, tiny_app, page, samples):
    page.locator("#examples button").nth(1).click()
    page.get_by_label("nullu").first.check()
    expect(in_use(page)).to_contain_text("nullu")
    slide(page, "k", 3)
    expect(page.locator("#edited")).to_have_attribute("data-setting", re.compile("nullu k=3"))
    settled(page)
    text = caption(page, "edited").text_content()
    other = visit(browser, tiny_app + page.locator(".hime-link").get_attribute("href"))
    page.reload()
    for visitor in (page, other):
        expect(caption(visitor, "edited")).to_have_text(text)
        expect(visitor.locator("#k input[type=number]")).to_have_value("3")
        expect(visitor.locator("#photo img")).to_be_visible()
    other.close()


def test_corrections_change_the_marks_and_not_the_text(page, samples):
    upload(page, samples[0].image)
    settled(page)
    text = caption(page, "original").text_content()
    word = page.locator("#original .hime-caption mark").first.text_content()
    own = next(w for w in re.findall(r"\b[a-z]{4,}\b", text) if not coco_vocabulary().category(w))
    for box, typed, verdict in [
        ("absent", word, "hallucinated"),
        ("present", word, "present"),
        ("present", own, "present"),
    ]:
        page.locator(f"#{box} input").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator(f"#original .hime-caption mark.{verdict}", has_text=typed).first).to_be_visible()
    expect(page.locator("#absent .token")).to_have_count(0)
    expect(page.locator("#reasons")).to_contain_text("It is there, by your word.")
    assert caption(page, "original").text_content() == text


def test_the_check_tab_marks_one_caption_or_a_file_and_keeps_text_as_text(page, vlm, samples, tmp_path):
    text = "A <b>lamp</b> stands by a <img src=x> curtain. There is no shelf."
    open_tab(page, "Check")
    page.locator("#check-photo input[type=file]").set_input_files(samples[0].image)
    expect(page.locator("#check-photo img")).to_be_visible()
    page.locator("#check-text textarea").fill(text)
    click(page, "Check this caption")
    expect(page.locator("#checked .hime-caption")).to_have_text(text)
    for mention in hime.check(vlm, samples[0].image, text).mentions:
        expect(page.locator(f"#checked .hime-caption mark.{mention.verdict}", has_text=mention.object)).to_be_visible()
    expect(page.locator("#checked b, #checked img")).to_have_count(0)
    page.locator("#check-text textarea").fill("Another text.")
    expect(page.locator("#checked .hime-caption")).to_have_count(0)

    (tmp_path / "alt.csv").write_text(f"image,text\nsome/{samples[1].image.name},A lamp.\ngone.png,A rug.\n")
    unfold(page, "Check a file of captions")
    page.locator("#check-files input[type=file]").set_input_files([tmp_path / "alt.csv", samples[1].image])
    expect(page.locator("#check-files .file-preview")).to_contain_text("alt")
    click(page, "Check the file")
    expect(page.locator("#checked-file")).to_contain_text("alt.csv, line 3: There is no photo gone.png.")
    marks = json.loads(downloaded(page, "#check-download a").path().read_text())
    assert [len(line["mentions"]) for line in marks] == [1, 0]


def test_mistakes_are_explained_as_text_and_a_heic_photo_is_shown(page, samples, tmp_path):
    (tmp_path / "<b>${6*7}.png").write_text("not a picture")
    upload(page, tmp_path / "<b>${6*7}.png")
    expect(page.locator("#captions [role=alert]")).to_contain_text("is not an image")
    expect(page.locator("#captions [role=alert] b")).to_have_count(0)
    page.locator("#photo").get_by_label("Remove Image").click()
    expect(page.locator("#captions")).to_contain_text("Upload or paste a photo")
    Image.open(samples[0].image).save(tmp_path / "phone.heic")
    upload(page, tmp_path / "phone.heic")
    settled(page)
    page.wait_for_function("document.querySelector('#photo img')?.naturalWidth > 0")
    choose(page, "model", "llava-1.5")
    expect(page.locator("#captions")).to_contain_text("make or upload one in the Calibrate tab")
    expect(page.locator(".hime-card, #his-chart svg")).to_have_count(0)


def test_the_layers_tab_shows_directions_and_a_typed_pair(page, samples):
    upload(page, samples[0].image)
    slide(page, "k", 3)
    open_tab(page, "Layers")
    expect(page.locator("#words tr")).to_have_count(4)
    expect(page.locator("#words")).to_contain_text("Gains on its output")
    open_tab(page, "Compare")
    page.get_by_label("nullu").first.check()
    expect(page.locator("#effect")).to_contain_text("nullu is")
    slide(page, "k", 3)
    page.locator("#pairs").get_by_label("add").check()
    open_tab(page, "Layers")
    expect(page.locator("#words")).to_contain_text("Words at one end")
    expect(page.locator("#words tr")).to_have_count(4)
    slide(page, "layer", 1)
    expect(page.locator("#spectrum")).to_contain_text("in layer 1, cut at k = 3")
    expect(page.locator("#overlay")).to_contain_text("add pairs")
    page.get_by_label("Truthful caption").fill("A dog.")
    page.get_by_label("Hallucinated caption").fill("A dog and a kite.")
    click(page, "Measure this pair")
    expect(page.locator("#pair-his .point")).to_have_count(3)
    expect(page.locator("#histograms")).to_contain_text("layer 1")
    open_tab(page, "Compare")
    page.locator("#examples button").first.click()
    open_tab(page, "Layers")
    expect(page.locator("#spectrum .main-svg").first).to_be_visible()
    expect(page.locator("#pair-his .point")).to_have_count(0)


def test_the_evaluate_tab_loads_and_extends_a_run_and_sets_the_sliders(cli, tiny, page, held_out_file, tmp_path):
    data = shutil.copytree(held_out_file.parent, tmp_path / "data") / held_out_file.name
    options = ["--k", 2, "--k", 7, "--layers", "0:2", "--layers", "1:3", "--max-new-tokens", TOKENS]
    cli("sweep", data, "--out", run := tmp_path / "run", *options, *tiny)
    open_tab(page, "Evaluate")
    unfold(page, "Run or load an evaluation")
    page.get_by_label("Run folder").fill("~photos/x")
    click(page, "Load the run folder")
    expect(page.locator("#jobs")).to_contain_text("Cannot read ~photos/x")
    page.get_by_label("Run folder").fill(str(run))
    click(page, "Load the run folder")
    expect(page.locator("#scores tr")).to_have_count(10)
    expect(page.locator("#grid")).to_contain_text("k = 7")
    expect(page.locator("#invented")).to_contain_text("Most often invented")
    page.get_by_label("The path of a dataset").fill(str(data))
    click(page, "Evaluate the setting in use")
    expect(page.locator("#evaluate-status")).to_contain_text("report.html")
    expect(page.locator("#arm input")).to_have_value(re.compile("grounded k=4"))
    for photo in data.parent.glob("photo*"):
        photo.write_text("damaged")
    choose(page, "arm", "hime k=7 layers=0:2")
    expect(page.locator("#adoption")).to_contain_text("Use this setting")
    expect(page.locator("#changed-photos")).to_contain_text("fixed")
    expect(page.locator("#changed-photos img")).to_have_count(0)
    expect(in_use(page)).to_contain_text("grounded")
    click(page, "Use this setting")
    expect(in_use(page)).to_contain_text("hime k=7 layers=0:2")
    for name in ("scores.json (yours)", "scores.json (yours, 2)"):
        (copy := tmp_path / "scores.json").write_text((run / "scores.json").read_text() + " " * len(name))
        with page.expect_file_chooser() as chooser:
            click(page, "Upload a run")
        chooser.value.set_files(copy)
        expect(page.locator("#run input")).to_have_value(name)


def test_a_calibration_outlives_a_reload_and_its_profile_is_used_by_nobody_else(browser, tiny_app, page, held_out_file):
    open_tab(page, "Calibrate")
    page.locator("#calibration-files input[type=file]").set_input_files(sorted(held_out_file.parent.iterdir()))
    expect(page.locator("#calibration-files .file-preview")).to_contain_text("photo7")
    page.locator("#calibrate").click()
    expect(page.locator("#jobs progress")).to_be_visible()
    click(page, "Cancel")
    expect(page.locator("#calibrate-status")).to_contain_text("Cancelled")
    page.locator("#calibrate").click()
    expect(page.locator("#jobs progress")).to_be_visible()
    page.reload()
    expect(page.locator("#calibrate-status")).to_contain_text("On 2 tuning photos its effect cannot be measured")
    expect(in_use(page)).to_contain_text("yours, calibrated on 8 photos")
    saved = downloaded(page, "#new-profile a").path()
    assert len(hime.Profile.load(saved).provenance.photos) == 6

    other = visit(browser, tiny_app)
    expect(other.locator("#effect")).to_contain_text("no measurement")
    open_tab(other, "Calibrate")
    with other.expect_file_chooser() as chooser:
        click(other, "Or upload a saved profile")
    chooser.value.set_files({"name": "mine.safetensors", "mimeType": "", "buffer": saved.read_bytes()})
    expect(in_use(other)).to_contain_text("mine.safetensors")
    click(other, "Stop using it")
    expect(in_use(other)).to_contain_text("the one that the app was started with")
    other.close()


def test_results_are_offered_only_while_they_are_of_the_setting(page, vlm, profile, samples):
    upload(page, samples[2].image)
    settled(page)
    click(page, "This photo under every k")
    click(page, "Caption it under every k")
    expected = vlm.caption(samples[2].image, edit=profile.edit(k=3), max_new_tokens=TOKENS)
    expect(page.locator("#ladder .hime-caption").nth(2)).to_have_text(letters_of(expected))
    click(page, "Export this edit")
    adapter = downloaded(page, "#export a")
    assert "grounded-k4" in adapter.suggested_filename
    assert "adapter_model.safetensors" in zipfile.ZipFile(adapter.path()).namelist()
    click(page, "Make a picture")
    assert Image.open(downloaded(page, "#slide a").path()).size == (1920, 1080)
    slide(page, "strength", 0)
    expect(page.locator("#effect")).to_contain_text("it changes nothing")
    expect(page.locator("#ladder .hime-caption, #export a, #slide a").locator("visible=true")).to_have_count(0)


def test_a_folder_gives_a_blind_test_and_a_table(page, samples, tmp_path):
    (tmp_path / "broken.png").write_text("no picture")
    open_tab(page, "Folder")
    page.locator("#folder-files input[type=file]").set_input_files(
        [*(s.image for s in samples[:2]), tmp_path / "broken.png"]
    )
    expect(page.locator("#folder-files .file-preview")).to_contain_text("broken")
    page.get_by_label("A blind test").first.check()
    click(page, "Compare these photos")
    for trial in (1, 2):
        expect(page.locator("#folder-result")).to_contain_text(f"Photo {trial} of 2")
        expect(page.locator("#folder-result mark")).to_have_count(0)
        click(page, "This one is better")
    expect(page.locator("#folder-result")).to_contain_text("of the 2 photos that you decided")
    page.get_by_label("A table").first.check()
    expect(page.locator("#folder-result")).to_contain_text("Left out: broken.png")
    with downloaded(page, "#folder-csv a").path().open(encoding="utf-8-sig", newline="") as file:
        assert {row["image"] for row in csv.DictReader(file)} == {"broken.png", *(s.image.name for s in samples[:2])}


def test_the_page_works_by_keyboard(page):
    page.get_by_role("button", name="Mountains").focus()
    page.keyboard.press("Enter")
    settled(page)
    page.locator(".hime-caption mark").first.focus()
    page.keyboard.press("Enter")
    expect(page.locator("#why")).to_contain_text("The chance of writing")
    page.locator("#k input[type=range]").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#k input[type=range]")).to_have_css("outline-style", "solid")
    page.locator("#last-layer").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#his-chart")).to_contain_text("layers 0 to 1 with k = 3")


def test_every_other_tab_works_by_keyboard_at_a_phones_width(page, samples, held_out_file):
    def press(target, key="Enter"):
        """Reach a control with the Tab key alone, and use it."""
        expect(target).to_be_visible()
        for _ in range(200):
            if target.evaluate("own => own === document.activeElement"):
                return page.keyboard.press(key)
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {target}")

    def use(role, name):
        press(page.get_by_role(role, name=name).first)
        mounted(page)

    def pick(box, files):
        with page.expect_file_chooser() as chooser:
            press(page.locator(f"#{box} button:has(input[type=file])"))
        chooser.value.set_files(files)

    page.set_viewport_size({"width": 390, "height": 800})
    use("tab", "Folder")
    pick("folder-files", [samples[0].image])
    expect(page.locator("#folder-files .file-preview")).to_contain_text("photo0")
    use("button", "Compare these photos")
    expect(page.locator("#folder-result")).to_contain_text("cut by the token limit")
    use("tab", "Check")
    pick("check-photo", samples[0].image)
    expect(page.locator("#check-photo img")).to_be_visible()
    press(page.locator("#check-text textarea"), "A")
    page.keyboard.type(" dog.")
    use("button", "Check this caption")
    expect(page.locator("#checked .hime-caption mark")).to_have_text("dog")
    use("tab", "Layers")
    press(page.locator("#layer input[type=range]"), "Home")
    expect(page.locator("#spectrum")).to_contain_text("in layer 0")
    use("tab", "Evaluate")
    use("button", "Run or load an evaluation")
    use("button", "Load the run folder")
    expect(page.locator("#jobs")).to_contain_text("Cannot read")
    use("tab", "Calibrate")
    pick("calibration-files", sorted(held_out_file.parent.iterdir()))
    expect(page.locator("#calibration-files .file-preview")).to_contain_text("photo7")
    press(page.locator("#calibrate"))
    click(page, "Cancel")
