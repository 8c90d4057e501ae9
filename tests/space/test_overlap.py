import itertools
import random
from collections import namedtuple

import torch

from space.plan import writes_overlap

Call = namedtuple("Call", "written also_written read number")


def test_a_written_tensor_overlaps_exactly_those_whose_stretch_of_memory_meets_its_own():
    rng, memory, answers = random.Random(0), torch.arange(60), set()

    def view():
        return memory[rng.randrange(50) :: rng.choice((1, 1, 2))][: rng.randrange(5)]

    for _ in range(300):
        written, read = ([view() for _ in range(rng.randint(1, 3))] for _ in "wr")
        pairs = *itertools.combinations(written, 2), *itertools.product(written, read)
        answers.add(wanted := any(len(a) and len(b) and a[0] <= b[-1] and b[0] <= a[-1] for a, b in pairs))
        assert writes_overlap(Call(written[1:], written[0], [*read, None], 3), ("written", "also_written")) == wanted
    assert answers == {False, True}
