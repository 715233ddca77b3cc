"""Train an EDM2 diffusion model.

    # The quickstart: offline, on a CPU
    accelerate launch train_scripts/train_edm2.py run.dir=runs/edm2
    # Your own images, with a network sized for them
    accelerate launch train_scripts/train_edm2.py data.source=~/photos data.resolution=64
    # The paper's recipe
    accelerate launch train_scripts/train_edm2.py --config img64-s

`--help` lists every setting. The loss is `EDM2.loss` in hfgen/diffusion/edm2.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("edm2")
