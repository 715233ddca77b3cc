"""torch-fidelity, which imports torchvision for datasets and networks that these tests never touch."""

import sys
from unittest.mock import MagicMock

import pytest


def import_torch_fidelity():
    names = ["torchvision", *(f"torchvision.{part}" for part in ("datasets", "transforms", "transforms.functional"))]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(
                sys.modules, name, MagicMock(CIFAR10=object, CIFAR100=object, STL10=object, __version__="1.0")
            )
        return pytest.importorskip("torch_fidelity", reason="needs `pip install --no-deps torch-fidelity`")
