"""`python -m rorqual` is the `rorqual` command."""

import sys

from rorqual.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
