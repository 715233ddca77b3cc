"""Train a flow-matching model.

    # The quickstart: offline, on a CPU
    accelerate launch train_scripts/train_flow.py run.dir=runs/flow
    # Your own images, with a network sized for them
    accelerate launch train_scripts/train_flow.py data.source=~/photos data.resolution=64
    # SiT's recipe, in latents
    accelerate launch train_scripts/train_flow.py --config sit-b2

`--help` lists every setting. The loss is `Flow.loss` in hfgen/diffusion/flow.py.
"""

import hfgen

if __name__ == "__main__":
    hfgen.train_script("flow")
