"""Train BeLFusion: accelerate launch train_scripts/train_belfusion.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("belfusion")
