"""Train a one-step generator: accelerate launch train_scripts/train_tbsm.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("tbsm")
