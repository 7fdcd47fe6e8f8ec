"""The `hime` command's table of contents, and its one way of failing."""

import os
import sys
from collections.abc import Sequence

import typer

from hime_core.errors import HimeError, first_line
from hime_ui.cli import evaluating, fitting, scoring, using

cli = typer.Typer(
    help="See, measure and ship weight edits that cut object hallucination in vision-language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cli.command()(using.app)
cli.command()(using.compare)
cli.command()(fitting.fit)
cli.command()(fitting.tune)
cli.command()(fitting.label)
cli.command()(evaluating.evaluate)
cli.command()(evaluating.sweep)
cli.command()(scoring.score)
cli.command()(using.export)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        cli(arguments, prog_name="hime")
    except (HimeError, OSError) as error:
        sys.exit(f"Error: {first_line(error)}")
