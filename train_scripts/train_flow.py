"""Train a flow-matching model: accelerate launch train_scripts/train_flow.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "flow", *sys.argv[1:]])
