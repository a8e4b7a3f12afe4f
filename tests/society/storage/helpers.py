from tests.helpers import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)
