"""Commands that put the app in front of people: app and deploy."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hime_core.common import defaults
from hime_ui.cli import options as o
from hime_ui.cli.printing import say


def app(
    port: Annotated[int | None, Option(min=1, max=65535, help="By default, the first free one from 7860.")] = None,
    model: Annotated[str | None, Option(help=f"A Hub name or a folder; by default {defaults.MODEL}.")] = None,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    checker: o.CheckerName = None,
    checker_profile: o.CheckerProfile = None,
    detector: o.SecondVoice = defaults.DETECTOR,
    share: Annotated[bool, Option("--share", help="Also get a public link, with a Space's restrictions.")] = False,
) -> None:
    """Start the app, by default on this machine only."""
    from hime_ui.page.server import Loading, serve

    serve(model, profile, Loading(quantize, tiled, o.detector_name(detector), checker, checker_profile), port, share)


def deploy(
    space: Annotated[str, Argument(help="The Space, as OWNER/NAME.")],
    dry_run: Annotated[Path | None, Option(help="Only stage the files, in this new folder.")] = None,
    profile: Annotated[
        list[Path] | None, Option(help="Offer this profile's model in place of the shipped ones; repeatable.")
    ] = None,
    hardware: Annotated[Literal["zero-gpu", "cpu"], Option(help="For a new Space.")] = "zero-gpu",
    private: Annotated[bool, Option("--private", help="Make a new Space private.")] = False,
    replace: Annotated[bool, Option("--replace", help="Overwrite the app of a Space that exists.")] = False,
) -> None:
    """Upload the app as a Hugging Face Space."""
    from hime_ui.deploy import stage, upload

    if dry_run:
        stage(dry_run, profile or ())
        say(f"Staged {space} in {dry_run}; nothing was uploaded.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        stage(Path(scratch) / "space", profile or ())
        print(f"Deployed {upload(Path(scratch) / 'space', space, hardware, private, replace)}")
