"""CUDA graphs, imitated on a CPU: a tape of operators that is replayed on the same tensors, with no Python between."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

WAITING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.entries.append(
                (operator, *pytree.tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.entries:
            for old, new in zip(pytree.tree_leaves(result), pytree.tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    replays = 0

    def __init__(self, device=None):
        pass

    def rehearse(self, work):
        with Tape() as tape:
            result = work()
        return result, any(entry[0] in WAITING for entry in tape.entries)

    def record(self, work):
        with Tape() as tape:
            outputs = work()
        done = [True]  # a tape does the work while it records, which stands for the first replay

        def replay():
            TapeRecorder.replays += 1
            done.pop() if done else tape.replay()

        return outputs, replay


def install(set_attribute):
    from hfgen import graphs
    from hfgen.training.choices import Choices

    make = Choices.make
    set_attribute(graphs, "recorder_for", TapeRecorder)
    set_attribute(Choices, "make", lambda *arguments: make(*arguments)._replace(replays=True))
    set_attribute(TapeRecorder, "replays", 0)


if __name__ == "__main__":
    from hfgen.cli import main

    install(setattr)
    main()
    assert TapeRecorder.replays
