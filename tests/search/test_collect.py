from costmodel.runlog import find_logs, read_runs
from search.collect import Collector
from search.gpu import Gpu
from space.knobs import config_key
from space.lending import times
from tests.search.faulty import FAULTY
from tests.support import ON_GPU


def test_collects_every_stage_once_and_exchanges_winners(tmp_path, monkeypatch):
    monkeypatch.setattr(FAULTY, "name", FAULTY.address)
    with Gpu(interpret=not ON_GPU) as gpu:
        first, second = Collector(FAULTY, gpu, tmp_path, scale=0.001).collect([])
        logs = {path: path.read_bytes() for path in find_logs([tmp_path])}
        assert Collector(FAULTY, gpu, tmp_path, scale=0.001).collect([]) == [first, second]
    assert logs == {path: path.read_bytes() for path in find_logs([tmp_path])}
    assert [run.strategy for run in read_runs(logs)] == ["random"] * 2 + ["guided"] * 2 + ["listed"] * 4
    assert config_key(first.config) in times(second)
