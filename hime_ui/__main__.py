"""`python -m hime_ui` is `hime`, for launchers that take a module."""

from hime_ui.cli.main import main

main()
