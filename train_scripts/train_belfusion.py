"""Train BeLFusion: accelerate launch train_scripts/train_belfusion.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "belfusion", *sys.argv[1:]])
