"""EDM with the Min-SNR loss weight (Hang et al. 2023): accelerate launch examples/min_snr.py data.source=~/photos"""

from torch import Tensor

import hfgen


class MinSNR(hfgen.EDM):
    name = "min-snr"  # for its run folders and model cards

    def loss_weight(self, sigma: Tensor) -> Tensor:
        """The signal-to-noise ratio, up to 5."""
        return ((self.settings.method.sigma_data / sigma) ** 2).clamp(max=5)


if __name__ == "__main__":
    hfgen.train_script(MinSNR)
