"""Start HIME Studio. Takes the options of `hime app`."""

import sys

from hime_ui.cli.main import main

if __name__ == "__main__":
    main(["app", *sys.argv[1:]])
