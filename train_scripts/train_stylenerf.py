"""Train StyleNeRF.

    accelerate launch train_scripts/train_stylenerf.py run.dir=runs/stylenerf
    accelerate launch train_scripts/train_stylenerf.py --config ffhq256 data.source=~/photos
    hfgen render runs/stylenerf --out renders

The first is the quickstart. The generator's loss is `StyleNeRF.generator_loss`, in hfgen/stylenerf/method.py. The
other losses are StyleGAN2's, in hfgen/stylegan2/method.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("stylenerf")
