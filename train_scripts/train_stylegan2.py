"""Train StyleGAN2-ADA.

    accelerate launch train_scripts/train_stylegan2.py run.dir=runs/stylegan2
    accelerate launch train_scripts/train_stylegan2.py data.source=~/photos data.resolution=256 data.mirror=true
    accelerate launch train_scripts/train_stylegan2.py data.source=~/photos run.init_from=ffhq256

The first is the quickstart, and the last fine-tunes a published network. The losses are `generator_loss`,
`path_length_loss`, `discriminator_loss` and `r1_loss` of `StyleGAN2`, in hfgen/stylegan2/method.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("stylegan2")
