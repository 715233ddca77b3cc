"""Train a prior over fields: accelerate launch train_scripts/train_diffusionpde.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("diffusionpde")
