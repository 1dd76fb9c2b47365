"""`python -m asyncpipe`."""

import sys

from asyncpipe.cli import main

if __name__ == "__main__":
    sys.exit(main())
