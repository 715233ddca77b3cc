"""Train StyleGAN2-ADA: accelerate launch train_scripts/train_stylegan2.py [--config FILE] [key=value ...]"""

import sys

from hfgen.cli import main

if __name__ == "__main__":
    main(["train", "stylegan2", *sys.argv[1:]])
