"""Train StyleNeRF: accelerate launch train_scripts/train_stylenerf.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("stylenerf")
