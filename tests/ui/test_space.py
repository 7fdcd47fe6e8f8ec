"""The staged Space under the real `spaces` package, and what it lets a visitor do."""

import shutil
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import gradio
import psutil
import pytest
from browser import caption, letters_of, open_tab, running_app, settled, shorten, upload, visit
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from huggingface_hub import HfApi, RepoCard, RepoUrl
from playwright.sync_api import expect
from servers import serving

from hime_ui import deploy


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


@pytest.mark.parametrize(
    ("refusal", "said"),
    [((402, {"error": "ZeroGPU needs a PRO account"}), "(402): ZeroGPU needs a PRO"), (None, "check the name and the")],
)
def test_deploy_passes_on_why_it_failed(cli, monkeypatch, refusal, said):
    with serving(lambda request: refusal) as hub:
        monkeypatch.setattr(deploy, "HfApi", partial(HfApi, endpoint=hub, token="made-up"))
        assert said in cli("deploy", "someone/hime", "--replace", fails=True)


@pytest.fixture
def zero_gpu(tmp_path):
    """The environment of a ZeroGPU Space, and the seconds that each GPU run so far has asked for."""
    pytest.importorskip("spaces")
    runs = []

    def scheduler(request):
        address = urlsplit(request.path)
        if address.path == "/schedule":
            runs.append(int(parse_qs(address.query)["durationSeconds"][0]))
        return 200, {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": "allowed"}

    (tmp_path / "cgroup").write_text("0::/\n")
    with serving(scheduler) as address:
        environment = {
            "SPACE_ID": "someone/hime",
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": address,
            "ZEROGPU_OFFLOAD_DIR": str(tmp_path / "packed"),
            "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": str(tmp_path / "model" / "*"),
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup"),
            "PYTHONPATH": str(Path(__file__).parents[1] / "helpers" / "without_gpu"),
        }
        yield environment, runs


def test_a_zero_gpu_space_starts_and_does_each_job_in_one_run_within_the_quota(
    browser, staged, zero_gpu, vlm, profile, tiny_folder, detector_folder, held_out_file, samples, tmp_path
):
    environment, runs = zero_gpu
    model = shutil.copytree(tiny_folder, tmp_path / "model")  # where `spaces` deletes the weights that it has packed
    shutil.rmtree(staged / "assets" / "profiles")
    profile.save(tmp_path / "profile")
    options = ["--model", model, "--profile", tmp_path / "profile", "--detector", detector_folder]
    with running_app(*options, root=staged, **environment) as url:
        assert any((tmp_path / "packed").iterdir())
        page = visit(browser, url)
        shorten(page, 64)
        upload(page, samples[0].image)
        settled(page)
        expect(caption(page, "edited")).to_have_text(letters_of(vlm.caption(samples[0].image, edit=profile.edit())))
        assert len(runs) == 1
        page.locator("#original .hime-caption mark").first.click()
        expect(page.locator(".hime-map")).to_be_visible()
        assert runs.pop() == 10 and len(runs) == 1

        page.get_by_role("button", name="This photo under every k").click()
        page.get_by_role("button", name="Caption it under every k").click()
        expect(page.locator("#ladder .hime-caption")).to_have_count(profile.rank(profile.setting()))
        assert len(runs) == 2
        assert max(process.num_fds() for process in psutil.Process().children() if "app.py" in process.cmdline()) < 64

        expect(page.get_by_label("Merged checkpoint")).to_have_count(0)
        page.get_by_role("button", name="Export this edit").click()
        with page.expect_download() as download:
            page.locator("#export a").click()
        assert "adapter_model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()

        open_tab(page, "Check")
        page.locator("#check-photo input[type=file]").set_input_files(samples[0].image)
        expect(page.locator("#check-photo img")).to_be_visible()
        page.locator("#check-text textarea").fill("A lamp and a kite.")
        page.get_by_role("button", name="Check this caption").click()
        expect(page.locator("#checked .hime-caption mark")).to_have_count(2)
        assert len(runs) == 3

        open_tab(page, "Layers")
        expect(page.locator("#words tr")).to_have_count(profile.rank(profile.setting()) + 1)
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
        expect(page.locator("#calibrate-status")).to_contain_text("This profile is in use")
        page.close()

        with pytest.raises(AppError, match="listed models"):
            Client(url).predict(handle_file(samples[0].image), model=str(detector_folder), api_name="/compare")
    assert 1.5 * max(runs) <= 120  # the slower cards ask for half as much again, of an anonymous visitor's day
