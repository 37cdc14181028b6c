import os

from streammetrics.io.sources.stdin import StdinSource
from tests.io.sources.reading import Reader


def test_a_pipe_gives_whole_lines_until_it_closes():
    outlet, inlet = os.pipe()
    with Reader(lambda: StdinSource(outlet)) as reader:
        os.write(inlet, b'{"n": 0}\n{"n"')
        assert not reader.catch_up().ended
        assert reader.events == [b'{"n": 0}']
        os.write(inlet, b': 1}\n{"n": 2}')
        os.close(inlet)
        reader.until(lambda status: status.ended)
        assert reader.poll().ended
    os.close(outlet)
    assert reader.events == [b'{"n": 0}', b'{"n": 1}', b'{"n": 2}']
