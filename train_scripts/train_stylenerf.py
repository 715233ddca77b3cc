"""Train StyleNeRF: accelerate launch train_scripts/train_stylenerf.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "stylenerf", *sys.argv[1:]])
