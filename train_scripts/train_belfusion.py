"""Train BeLFusion.

    accelerate launch train_scripts/train_belfusion.py run.dir=runs/belfusion
    accelerate launch train_scripts/train_belfusion.py data.source=~/mocap
    hfgen predict runs/belfusion builtin:walkers --out futures.npz

The first is the quickstart. The diffusion loss is `BeLFusion.loss`, in hfgen/belfusion/method.py. Those of the earlier
stages are `Behaviour.loss` and `ObservationAutoencoder.loss`, in hfgen/belfusion/stages.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("belfusion")
