"""The app in a real browser: on the tiny model for every tab, and on a real SmolVLM for the main path."""

import json
import re
import zipfile

import pytest
from browser import caption, choose, letters_of, open_tab, running_app, settled, slide, upload, visit
from playwright.sync_api import expect

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.evaluation.results import shipped_results
from hime_core.objects.vocabulary import coco_vocabulary


@pytest.fixture
def page(browser, tiny_app):
    opened = visit(browser, tiny_app)
    yield opened
    opened.close()


@pytest.mark.real
def test_sliders_change_the_plot_and_the_edited_caption_of_a_real_model(browser):
    with running_app(HIME_DTYPE="") as url:  # in the dtype that a user gets
        page = visit(browser, url)
        upload(page, ASSETS / "examples" / "coffee.jpg")
        settled(page)
        original, edited = (caption(page, side).text_content() for side in ("original", "edited"))
        expect(page.locator("#original mark.present", has_text="cup").first).to_be_visible()
        expect(page.locator("#reasons")).to_contain_text("cup")
        shade = page.locator("#his-chart .shapelayer path").get_attribute("d")

        page.get_by_role("button", name="Use the paper's setting").click()
        expect(page.locator("#his-chart")).to_contain_text("layers 20 to 31 with k = 5")
        slide(page, "k", 20)
        slide(page, "first-layer", 14)
        expect(page.locator("#his-chart")).to_contain_text("layers 14 to 31 with k = 20")
        assert page.locator("#his-chart .shapelayer path").get_attribute("d") != shade
        expect(caption(page, "edited")).not_to_have_text(edited)
        settled(page)
        assert caption(page, "edited").text_content() not in ("", edited, original)
        assert caption(page, "original").text_content() == original

        open_tab(page, "Evaluate")
        results = next(iter(shipped_results("HuggingFaceTB/SmolVLM-500M-Instruct").values()))
        expect(page.locator("#scores tr")).to_have_count(len(results.arms) + 1)
        expect(page.locator("#tradeoff .point")).to_have_count(len(results.arms))
        page.close()


def test_the_last_slider_position_wins_and_visitors_stay_apart(browser, tiny_app, page, vlm, profile, samples):
    other = visit(browser, tiny_app)
    for visitor, sample in ((page, samples[0]), (other, samples[1])):
        upload(visitor, sample.image)
    for k in (3, 1, 2, 3, 1):
        slide(page, "k", k)
        slide(other, "k", k + 1)
    for visitor, sample, k in ((page, samples[0], 1), (other, samples[1], 2)):
        for side, edit in (("edited", profile.edit(k=k)), ("original", None)):
            expect(caption(visitor, side)).to_have_text(letters_of(vlm.caption(sample.image, edit=edit)))
    other.close()


def test_the_plot_follows_the_controls_and_shows_the_strengths_of_the_edit(page, profile):
    def shows(setting):
        first, stop = setting.layers
        expect(page.locator("#his-chart")).to_contain_text(f"layers {first} to {stop - 1} with k = {setting.k}")
        page.wait_for_function(
            """(expected) => document.querySelector("#his-chart .js-plotly-plot")?.data[2].y
                .every((y, layer) => Math.abs(y - expected[layer]) < 1e-9)""",
            arg=profile.strengths(setting).tolist(),
        )

    page.wait_for_timeout(1000)  # every event of the page's start has passed
    shows(profile.setting())
    for name, value in {"k": 3, "strength": 2.5, "first-layer": 0, "last-layer": 1}.items():
        slide(page, name, value)
    shows(profile.setting(k=3, strength=2.5, layers=(0, 2)))
    page.locator("#method").get_by_label("nullu").check()
    shows(profile.setting("nullu"))


def test_corrections_change_the_marks_and_not_the_text(page, samples):
    upload(page, samples[0].image)
    settled(page)
    text = caption(page, "original").text_content()
    word = page.locator("#original mark.hallucinated").first.text_content()
    own = next(w for w in re.findall(r"\b[a-z]{4,}\b", text) if not coco_vocabulary().category(w))
    for typed in (word, own):
        page.get_by_label("Really in the photo").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("#original mark.present", has_text=typed).first).to_be_visible()
    expect(page.locator("#reasons")).to_contain_text("It is there, by your word.")
    assert caption(page, "original").text_content() == text


def test_the_check_tab_marks_one_caption_or_a_file_and_keeps_text_as_text(page, vlm, samples, tmp_path):
    text = "A <b>lamp</b> stands by a <img src=x> curtain. There is no shelf."
    open_tab(page, "Check")
    page.locator("#check-photo input[type=file]").set_input_files(samples[0].image)
    expect(page.locator("#check-photo img")).to_be_visible()
    page.locator("#check-text textarea").fill(text)
    page.get_by_role("button", name="Check this caption").click()
    expect(page.locator("#checked .hime-caption")).to_have_text(text)
    for mention in hime.check(vlm, samples[0].image, text).mentions:
        expect(page.locator(f"#checked .hime-caption mark.{mention.verdict}", has_text=mention.object)).to_be_visible()
    expect(page.locator("#checked b, #checked img")).to_have_count(0)

    (tmp_path / "alt.csv").write_text(f"image,text\nsome/{samples[1].image.name},A lamp.\ngone.png,A rug.\n")
    page.get_by_role("button", name="Check a file of captions").click()
    page.locator("#check-files input[type=file]").set_input_files([tmp_path / "alt.csv", samples[1].image])
    expect(page.locator("#checked .hime-caption")).to_have_count(0)
    page.get_by_role("button", name="Check the file").click()
    expect(page.locator("#checked")).to_contain_text("alt.csv, line 3: There is no photo gone.png.")
    with page.expect_download() as download:
        page.locator("#check-download a").click()
    assert [len(line["mentions"]) for line in json.loads(download.value.path().read_text())] == [1, 0]


def test_mistakes_are_explained_as_text_and_can_be_mended(page, samples, tmp_path):
    (tmp_path / "<b>${6*7}.png").write_text("not a picture")
    upload(page, tmp_path / "<b>${6*7}.png")
    expect(page.locator("#status")).to_contain_text("is not an image")
    expect(page.locator("#status b")).to_have_count(0)
    page.locator("#examples button").first.click()
    settled(page)
    slide(page, "first-layer", 1)
    slide(page, "last-layer", 0)
    expect(page.locator("#status")).to_contain_text("is after the last")
    slide(page, "last-layer", 2)
    settled(page)


def test_the_layers_tab_shows_directions_and_a_typed_pair(page, samples):
    upload(page, samples[0].image)
    slide(page, "k", 3)
    open_tab(page, "Layers")
    expect(page.locator("#words tr")).to_have_count(4)
    expect(page.locator("#words")).to_contain_text("Gain on its output")
    open_tab(page, "Compare")
    page.get_by_label("nullu").first.check()
    expect(page.locator("#effect")).to_contain_text("nullu is")
    slide(page, "k", 3)
    open_tab(page, "Layers")
    expect(page.locator("#words")).to_contain_text("Words at one end")
    expect(page.locator("#words tr")).to_have_count(4)
    slide(page, "layer", 2)
    expect(page.locator("#spectrum")).to_contain_text("in layer 2, cut at k = 3")
    expect(page.locator("#overlay")).to_contain_text("SmolVLM-256M")
    page.get_by_label("Truthful caption").fill("A dog.")
    page.get_by_label("Hallucinated caption").fill("A dog and a kite.")
    page.get_by_role("button", name="Measure this pair").click()
    expect(page.locator("#pair-his .point")).to_have_count(3)
    expect(page.locator("#histograms")).to_contain_text("layer 2")


def test_the_evaluate_tab_loads_and_extends_a_run_and_sets_the_sliders(cli, tiny, page, held_out_file, tmp_path):
    cli("sweep", held_out_file, "--out", tmp_path, "--k", 2, "--k", 7, "--layers", "0:2", "--layers", "1:3", *tiny)
    open_tab(page, "Evaluate")
    page.get_by_role("button", name="Run or load an evaluation").click()
    page.get_by_label("Run folder").fill(str(tmp_path))
    page.get_by_role("button", name="Load the run folder").click()
    expect(page.locator("#scores tr")).to_have_count(10)
    expect(page.locator("#grid")).to_contain_text("k = 7")
    expect(page.locator("#invented")).to_contain_text("Most often invented")
    page.get_by_label("The path of a dataset").fill(str(held_out_file))
    page.get_by_role("button", name="Evaluate the setting of the Compare tab").click()
    expect(page.locator("#scores")).to_contain_text("grounded k=4")
    choose(page, "arm", "hime k=7 layers=0:2")
    expect(page.locator("#evaluate-status")).to_contain_text("now uses hime k=7")
    open_tab(page, "Compare")
    expect(page.locator("#his-chart")).to_contain_text("layers 0 to 1 with k = 7")
    expect(page.get_by_label("hime (the paper)").first).to_be_checked()


def test_a_calibrated_profile_is_used_at_once_and_by_nobody_else(browser, tiny_app, page, held_out_file):
    open_tab(page, "Calibrate")
    page.locator("#calibration-files input[type=file]").set_input_files(sorted(held_out_file.parent.iterdir()))
    expect(page.locator("#calibration-files")).to_contain_text("photo7")
    page.locator("#calibrate").click()
    expect(page.locator("#calibrate-status")).to_contain_text(" s)")
    page.locator("#cancel-calibration").click()
    expect(page.locator("#calibrate-status")).to_contain_text("Stopped")
    page.locator("#calibrate").click()
    expect(page.locator("#calibrate-status")).to_contain_text("now uses this profile")
    with page.expect_download() as download:
        page.locator("#new-profile a").click()
    assert len(hime.Profile.load(download.value.path()).provenance.photos) == 6
    open_tab(page, "Compare")
    expect(page.locator("#effect")).to_contain_text("On 2 tuning photos")

    other = visit(browser, tiny_app)
    expect(other.locator("#effect")).to_contain_text("no measurement")
    open_tab(other, "Calibrate")
    saved = {"name": "mine.safetensors", "mimeType": "", "buffer": download.value.path().read_bytes()}
    other.locator("#saved-profile input[type=file]").set_input_files(saved)
    expect(other.locator("#calibrate-status")).to_contain_text("now uses this profile")
    open_tab(other, "Compare")
    expect(other.locator("#effect")).to_contain_text("On 2 tuning photos")
    other.close()


def test_the_edit_downloads_as_an_adapter(page):
    page.get_by_role("button", name="Export this edit").click()
    with page.expect_download() as download:
        page.locator("#export a").click()
    assert "adapter_model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()


def test_the_ladder_has_every_ks_caption(page, vlm, profile, samples):
    upload(page, samples[2].image)
    settled(page)
    page.get_by_role("button", name="This photo under every k").click()
    page.get_by_role("button", name="Caption it under every k").click()
    expect(page.locator("#ladder .hime-caption")).to_have_count(4)
    expected = vlm.caption(samples[2].image, edit=profile.edit(k=3))
    expect(page.locator("#ladder .hime-caption").nth(2)).to_have_text(letters_of(expected))


def test_the_page_works_by_keyboard_and_fits_a_laptop(page):
    page.locator("#examples button").first.focus()
    page.keyboard.press("Enter")
    settled(page)
    page.locator("#k input[type=range]").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#his-chart")).to_contain_text("with k = 3")
    for part in ("photo", "original", "edited", "his-chart"):
        expect(page.locator(f"#{part}")).to_be_in_viewport()


def test_a_model_without_a_profile_leads_to_calibrate(page):
    choose(page, "model", "llava-1.5")
    expect(page.locator("#status")).to_contain_text("make or upload one in the Calibrate tab")
