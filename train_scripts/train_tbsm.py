"""Train a one-step generator: accelerate launch train_scripts/train_tbsm.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "tbsm", *sys.argv[1:]])
