"""The same as `jaxattn train`."""

import sys

from jaxattn.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
