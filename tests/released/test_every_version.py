import gzip
import pickle

import pytest

from released import FIXTURES
from released.every_version import use
from released.plain import assert_holds, plain

STORED = {
    (path.name, name): entry
    for path in sorted(FIXTURES.glob("used_objects_*"))
    for name, entry in pickle.loads(gzip.decompress(path.read_bytes())).items()
}


@pytest.mark.parametrize(("file", "name"), STORED)
def test_a_used_object_gives_what_it_gave(file, name):
    pickled, expected = STORED[file, name]
    item = pickle.loads(pickled)
    assert repr(item) and str(item)
    assert_holds(plain(use(name, item)), expected, name)
