"""`python -m tensight` is the `tensight` command."""

import sys

from tensight.cli import main

if __name__ == "__main__":
    sys.exit(main())
