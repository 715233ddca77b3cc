"""Train an EDM diffusion model.

    # The quickstart: offline, on a CPU
    accelerate launch train_scripts/train_edm.py run.dir=runs/edm
    # Your own images, with a network sized for them
    accelerate launch train_scripts/train_edm.py data.source=~/photos data.resolution=64
    # The paper's recipe
    accelerate launch train_scripts/train_edm.py --config cifar10

`--help` lists every setting. The loss is `EDM.loss` in hfgen/diffusion/edm.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("edm")
