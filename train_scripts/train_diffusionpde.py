"""Train a diffusion prior over physical fields.

    # The quickstart: Darcy flow, offline, on a CPU
    accelerate launch train_scripts/train_diffusionpde.py run.dir=runs/darcy
    # Your own fields
    accelerate launch train_scripts/train_diffusionpde.py data.source=darcy.mat data.fields=[k,p]
    # PosteriorBench's recipe
    accelerate launch train_scripts/train_diffusionpde.py --config darcy

`--help` lists every setting. The loss is `DiffusionPDE.loss` in hfgen/diffusionpde/method.py, which gives
normalised fields to `EDM.loss` in hfgen/diffusion/edm.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("diffusionpde")
