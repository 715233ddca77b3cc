import pytest
import torch

from hfgen.runtime.precision import float32_math, full_precision
from support import runs

BACKENDS = torch.backends
SWITCHES = [BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv]
WISHES = {
    "none": lambda: None,
    "everywhere": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "products": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "convolutions": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
    "the older switch": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}


def switches():
    return [switch.fp32_precision for switch in SWITCHES]


@pytest.fixture(params=WISHES)
def wish(request):
    """What a user's own program has set."""
    with float32_math("bf16"):  # which puts the switches back afterwards
        WISHES[request.param]()
        yield switches()
        BACKENDS.fp32_precision = "none"


@pytest.mark.parametrize(
    ("precision", "expected"), [("fp32", (False, False)), ("bf16", (True, False)), ("tf32", (True, True))]
)
def test_a_precision_sets_tf32_by_both_of_pytorchs_interfaces_and_puts_it_back(wish, precision, expected):
    with float32_math(precision):
        assert (BACKENDS.cudnn.allow_tf32, BACKENDS.cuda.matmul.allow_tf32) == expected
        convolutions, products = ("tf32" if allowed else "ieee" for allowed in expected)
        assert switches() == [convolutions, convolutions, products, "ieee", "ieee"]
    assert switches() == wish


def test_training_works_under_any_of_them_and_keeps_them(wish):
    runs.train(train__steps=1)
    assert switches() == wish


def test_full_precision_overrules_autocast():
    with torch.autocast("cpu", torch.bfloat16), full_precision(torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32 and set(switches()) == {"ieee"}
