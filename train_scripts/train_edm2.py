"""Train an EDM2 diffusion model: accelerate launch train_scripts/train_edm2.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("edm2")
