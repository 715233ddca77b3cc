"""Train a one-step generator by three-body scattering.

    # The quickstart: train a flow and convert it, offline, on a CPU
    accelerate launch train_scripts/train_tbsm.py run.dir=runs/tbsm
    # Convert a model that you have
    accelerate launch train_scripts/train_tbsm.py run.init_from=runs/edm data.source=builtin:fashion
    # Your own images: train a flow on them, and convert it
    accelerate launch train_scripts/train_tbsm.py data.source=~/photos data.resolution=64

`--help` lists every setting. The loss is `TBSM.loss` and `scatter` in hfgen/diffusion/tbsm.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("tbsm")
