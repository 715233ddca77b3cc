"""Train an EDM2 diffusion model: accelerate launch train_scripts/train_edm2.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "edm2", *sys.argv[1:]])
