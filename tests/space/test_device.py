from dataclasses import replace

import pytest

from space.device import catalogue, find_device
from space.errors import InputError
from space.store import known_schedules


def test_similar_names_are_different_devices():
    devices = [find_device(name) for name in ("H200", "H200 NVL", "GH200", "H20")]
    assert [[a.same_model(b) for b in devices].count(True) for a in devices] == [1, 1, 1, 1]
    h200, _, _, h20 = devices
    assert h200.similarity(find_device("H100")) > h200.similarity(h20) > h200.similarity(find_device("MI300X"))


def test_a_name_does_not_make_a_device():
    mi300x = find_device("MI300X")
    big, small = (replace(device, name="AMD Radeon Graphics") for device in (mi300x, find_device("W6600")))
    assert not big.same_model(small)
    assert big.slug != small.slug
    assert max(catalogue(), key=big.similarity) == mi300x


def test_the_catalogue_agrees_with_what_drivers_reported():
    for device in {schedule.device for schedule in known_schedules("embedding_bag")}:
        listed = find_device(device.name)
        assert listed.same_model(device)
        assert replace(listed, memory_mb=device.memory_mb) == device


def test_an_unknown_gpu_lists_the_known_ones():
    with pytest.raises(InputError, match="NVIDIA GeForce RTX 4090"):
        find_device("Voodoo 2")
