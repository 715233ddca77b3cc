"""Train a flow-matching model: accelerate launch train_scripts/train_flow.py [--config FILE] [key=value ...]"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("flow")
