"""The same as `jaxattn eval`."""

import sys

from jaxattn.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
