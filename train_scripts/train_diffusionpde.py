"""Train a prior over fields: accelerate launch train_scripts/train_diffusionpde.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "diffusionpde", *sys.argv[1:]])
