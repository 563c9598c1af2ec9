import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefleet.formats import zip_streams
from tunefleet.formats.zip_streams import Damaged, Member

FILES = {
    "empty": b"",
    "ünïcode": b"PK\x03\x04" * 50,
    "text": b"words " * 100,
    "last": b"PK\x07\x08",
}


def streamed(deflate):
    members = (Member(n, len(c), [c[:3], c[3:]], deflate) for n, c in FILES.items())
    return b"".join(zip_streams.write(members))


def of_an_old_server(deflate):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED * deflate) as archive:
        for name, content in FILES.items():
            archive.writestr(name, content)
    return stream.getvalue()


def unpacked(archive, step=1 << 20):
    chunks = (archive[start : start + step] for start in range(0, len(archive), step))
    return {name: b"".join(content) for name, content in zip_streams.read(chunks)}


@given(
    st.sampled_from([streamed, of_an_old_server]), st.booleans(), st.booleans(), st.integers(1, 99)
)
def test_a_zip_is_read_however_it_is_cut_into_chunks(pack, deflate, is_zip64, step):
    with pytest.MonkeyPatch.context() as patch:
        if is_zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        archive = pack(deflate)

    assert unpacked(archive, step) == FILES
    assert [name for name, _ in zip_streams.read([archive])] == list(FILES)
    stock = zipfile.ZipFile(io.BytesIO(archive))
    assert {name: stock.read(name) for name in stock.namelist()} == FILES


@pytest.mark.parametrize("deflate", [False, True])
def test_a_zip_that_ends_anywhere_among_its_files_is_damaged(deflate):
    archive = streamed(deflate)

    for end in range(archive.index(b"PK\x01\x02") + 4):
        with pytest.raises(Damaged):
            unpacked(archive[:end])


def test_a_changed_byte_is_noticed():
    with pytest.raises(Damaged, match="checksum"):
        unpacked(streamed(False).replace(b"words", b"wards", 1))
