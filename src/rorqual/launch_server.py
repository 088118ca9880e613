"""`python -m rorqual.launch_server` is `rorqual serve`, under the name that SGLang users know."""

import sys

from rorqual.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
