"""Staging the app as a Hugging Face Space, and uploading it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi, SpaceHardware
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx

from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import require_vacant, staged
from hime_core.profile import Profile

_CHECKOUT = Path(__file__).parent.parent
_FILES = {"Space.md": "README.md", "app.py": "app.py", "requirements.txt": "requirements.txt", "LICENSE": "LICENSE"}
_FOLDERS = ("hime_core", "hime_ui", "assets")
HARDWARE = {"zero-gpu": SpaceHardware.ZERO_A10G, "cpu": SpaceHardware.CPU_BASIC}


def stage(out: Path, profiles: Sequence[Path] = ()) -> None:
    """Write the Space's files to a new folder. Visitors get the models of `profiles`, by default the shipped ones."""
    if not (_CHECKOUT / "Space.md").is_file():
        raise HimeError("Deploying needs a checkout of the repository; run `pip install -e .` in one.")
    require_vacant(out)
    for profile in profiles:
        if (model := Profile.load(profile).model).revision is None:
            raise HimeError(f"{profile} was fitted on the folder {model.name}; a Space needs a model from the Hub.")
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.pyi", *(["*.safetensors"] if profiles else []))
    with staged(out) as draft:
        for folder in _FOLDERS:
            shutil.copytree(_CHECKOUT / folder, draft / folder, ignore=skipped)
        for source, name in _FILES.items():
            shutil.copyfile(_CHECKOUT / source, draft / name)
        for index, profile in enumerate(profiles):
            shutil.copyfile(profile, draft / "assets" / "profiles" / f"{index:02}.safetensors")


def upload(folder: Path, space: str, hardware: str, private: bool, replace: bool) -> str:
    """Create the Space, or with `replace` update it, and return its address."""
    api = HfApi()
    try:
        if not replace and api.repo_exists(space, repo_type="space"):
            raise HimeError(f"The Space {space} exists; add --replace to overwrite its app.")
        address = api.create_repo(
            space,
            repo_type="space",
            space_sdk="gradio",
            space_hardware=HARDWARE[hardware],
            private=private,
            exist_ok=replace,
        )
        api.upload_folder(
            repo_id=address.repo_id,
            repo_type="space",
            folder_path=folder,
            delete_patterns=[f"{name}/*" for name in _FOLDERS],
            commit_message="Deploy HIME Studio",
        )
    except HfHubHTTPError as error:
        status = error.response.status_code
        advice = " Check `hf auth login`." if status in (401, 403) else ""
        reason = error.server_message or first_line(error)
        raise HimeError(f"The Hub refused to deploy {space} ({status}): {reason}{advice}") from error
    except (HFValidationError, httpx.HTTPError, OSError) as error:
        raise HimeError(f"Could not deploy {space}; check the name and the network ({first_line(error)})") from error
    return str(address)
