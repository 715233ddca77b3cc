"""Train StyleGAN2-ADA: accelerate launch train_scripts/train_stylegan2.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("stylegan2")
