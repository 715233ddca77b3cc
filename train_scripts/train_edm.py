"""Train an EDM diffusion model: accelerate launch train_scripts/train_edm.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "edm", *sys.argv[1:]])
