import os
from pathlib import Path

import pytest
import torch
from browser import chromium, running_app
from made_up import write_dataset
from tiny_models import save_tiny_detector, save_tiny_model

import hime_core as hime
from hime_core.methods import METHODS
from hime_ui.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIME_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HIME_DTYPE", "float32")  # a random model is all near-ties, which bf16 breaks by chance
        if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, as has whatever it starts
            patch.setenv("OMP_NUM_THREADS", "1")
            torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def no_silent_fallback(caplog):
    """A broken fast engine would otherwise pass every test, by giving way to the plain one."""
    yield
    assert not [record for record in caplog.get_records("call") if "plain engine" in record.getMessage()]


@pytest.fixture
def one_candidate(monkeypatch):
    """Tuning tries only each method's starting setting."""
    for method in METHODS.values():
        monkeypatch.setattr(type(method), "search_axes", lambda *arguments: [[]])


@pytest.fixture(scope="session")
def reference_data():
    if "HIME_TEST_DATA" not in os.environ:
        pytest.skip("HIME_TEST_DATA does not name a folder with coco/ and reference/")
    return Path(os.environ["HIME_TEST_DATA"])


@pytest.fixture(scope="session")
def calibration_file(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("calibration"), seed=1)


@pytest.fixture(scope="session")
def held_out_file(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("held_out"), seed=2)


@pytest.fixture(scope="session")
def samples(calibration_file):
    return hime.read_dataset(calibration_file)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model("idefics3", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vlm(tiny_folder):
    return hime.load(tiny_folder, device="cpu", dtype=torch.float32)


@pytest.fixture(scope="session")
def profile(vlm, samples):
    return hime.fit(vlm, samples, pairs=["given", "add"])


@pytest.fixture(scope="session")
def profile_file(profile, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "tiny.safetensors"
    profile.save(path)
    return path


@pytest.fixture(scope="session")
def detector_folder(tmp_path_factory):
    return save_tiny_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def tiny_app(tiny_folder, profile_file, detector_folder):
    with running_app("--model", tiny_folder, "--profile", profile_file, "--detector", detector_folder) as url:
        yield url


@pytest.fixture
def cli(capsys):
    """Run `hime` in this process. Returns its standard output, or its error line if it `fails`."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        return exit_info.value.code if fails else capsys.readouterr().out

    return run


@pytest.fixture
def tiny(tiny_folder, profile_file):
    """The options that choose the tiny model."""
    return ["--model", tiny_folder, "--profile", profile_file]
