"""What the interpreter cannot show of adopted kernels: their binaries, and torch.compile."""

import json
from pathlib import Path

from tests.support import python


def test_a_captured_kernel_compiles_as_in_its_program_and_dynamo_takes_adopted_ones(tmp_path):
    seen = json.loads(python(Path(__file__).with_name("compiling.py"), tmp_path, TRITON_CACHE_DIR=tmp_path).stdout)
    own, capped = seen["captured"]["own"], seen["captured"]["capped"]
    assert seen["captured"]["same"] and 8 < own["registers"] < 64 and own["spills"] == own["shared_bytes"] == 0
    assert capped["registers"] == 32 and capped["spills"] > 0
    assert seen["pipelined"] == [False, True, False]
    assert seen["traced"] == [[16], True]
