"""The staged Space, with its GPU work in forked workers, and what it lets a visitor do."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import gradio
import pytest
from browser import caption, letters_of, open_tab, running_app, settled, upload, visit
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from huggingface_hub import RepoCard, RepoUrl
from playwright.sync_api import expect

from hime_ui import deploy
from hime_ui.page.zero_gpu import SECONDS


@pytest.fixture
def staged(cli, tmp_path):
    cli("deploy", "someone/hime", "--dry-run", tmp_path / "space")
    return tmp_path / "space"


def test_the_staged_space_has_its_card_and_only_the_app(cli, staged):
    card = RepoCard.load(staged / "README.md").data
    assert (card["sdk"], card["app_file"], card["python_version"]) == ("gradio", "app.py", "3.12")
    assert card["sdk_version"].split(".")[0] == gradio.__version__.split(".")[0]
    assert len(card["short_description"]) <= 60
    expected = {"LICENSE", "README.md", "app.py", "assets", "hime_core", "hime_ui", "requirements.txt"}
    assert {path.name for path in staged.iterdir()} == expected
    assert "already holds something" in cli("deploy", "someone/hime", "--dry-run", staged, fails=True)


def test_deploy_uploads_the_staged_files_and_overwrites_only_when_told(cli, profile_file, monkeypatch):
    uploads = []
    hub = SimpleNamespace(
        repo_exists=lambda space, repo_type: bool(uploads),
        create_repo=lambda space, **options: RepoUrl(f"https://huggingface.co/spaces/{space}"),
        upload_folder=lambda repo_id, folder_path, **options: uploads.append((repo_id, *folder_path.glob("app.py"))),
    )
    monkeypatch.setattr(deploy, "HfApi", lambda: hub)
    assert "spaces/someone/hime" in cli("deploy", "someone/hime")
    assert "--replace" in cli("deploy", "someone/hime", fails=True)
    cli("deploy", "someone/hime", "--replace")
    assert [(space, file.name) for space, file in uploads] == [("someone/hime", "app.py")] * 2
    assert "a model from the Hub" in cli("deploy", "someone/hime", "--profile", profile_file, fails=True)


def test_a_space_does_its_gpu_work_in_forked_workers_and_keeps_visitors_to_its_list(
    browser, staged, vlm, profile, profile_file, detector_folder, held_out_file, samples, tmp_path
):
    shutil.rmtree(staged / "assets" / "profiles")
    (staged / "assets" / "profiles").mkdir()
    shutil.copy(profile_file, staged / "assets" / "profiles")
    platform = {
        "SPACE_ID": "someone/hime",
        "SPACES_ZERO_GPU": "true",
        "PYTHONPATH": str(Path(__file__).with_name("forking")),
        "FORKED_CALLS": str(tmp_path / "calls"),
        "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork
    }
    with running_app("--detector", detector_folder, root=staged, **platform) as url:
        page = visit(browser, url)
        upload(page, samples[0].image)
        settled(page)
        expect(caption(page, "edited")).to_have_text(letters_of(vlm.caption(samples[0].image, edit=profile.edit())))
        expect(page.get_by_label("Merged checkpoint")).to_have_count(0)

        open_tab(page, "Layers")
        expect(page.locator("#words tr")).to_have_count(33)
        page.get_by_role("button", name="Measure this pair").click()
        expect(page.get_by_role("alert")).to_contain_text("Each caption of the pair needs")

        open_tab(page, "Evaluate")
        page.get_by_role("button", name="Run or load an evaluation").click()
        expect(page.get_by_role("button", name="Upload a run")).to_be_visible()
        expect(page.get_by_label("Run folder")).to_have_count(0)

        open_tab(page, "Calibrate")
        page.locator("#calibration-files input[type=file]").set_input_files(sorted(held_out_file.parent.iterdir()))
        expect(page.locator("#calibration-files")).to_contain_text("photo7")
        page.locator("#calibrate").click()
        expect(page.locator("#calibrate-status")).to_contain_text("now uses this profile")
        page.close()

        with pytest.raises(AppError, match="listed models"):
            Client(url).predict(handle_file(samples[0].image), model=str(detector_folder), api_name="/compare")
    assert {line.split()[0] for line in (tmp_path / "calls").read_text().splitlines()} == set(SECONDS)
