"""The `hime` command's table of contents, and its one way of failing."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import typer

from hime_core.common import distributed
from hime_core.common.errors import explained
from hime_ui.cli import checking, comparing, evaluating, explaining, exporting, fitting, scoring, serving, tabulating

cli = typer.Typer(
    help="See, measure and ship weight edits that cut object hallucination in vision-language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cli.command()(serving.app)
cli.command()(comparing.compare)
cli.command()(checking.check)
cli.command()(explaining.explain)
cli.command()(fitting.fit)
cli.command()(fitting.tune)
cli.command()(fitting.label)
cli.command()(evaluating.evaluate)
cli.command()(evaluating.sweep)
cli.command()(tabulating.table)
cli.command()(scoring.score)
cli.command()(exporting.export)
cli.command()(serving.deploy)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a caption may hold what the terminal's encoding lacks
    try:
        with distributed.process_group(), redirect_stdout(sys.stdout if distributed.is_main() else io.StringIO()):
            cli(arguments, prog_name="hime", obj=sys.argv[1:] if arguments is None else arguments)
    except Exception as error:
        if (line := explained(error)) is None:
            raise
        sys.exit(f"Error: {line}")
