import hashlib
import os

from common.runtime import hashes
from tests.helpers import overwrite


def test_weights_are_read_again_only_after_a_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashes, "REMEMBERED_BYTES", 10)
    reads, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: reads.append(1) or digest(*args))
    (file := tmp_path / "weights").write_bytes(b"a" * 20)

    def reads_of_one_call():
        reads.clear()
        assert hashes.hash_weights([file], 3) == hashes.combine([hashlib.sha256(file.read_bytes()).hexdigest()], 3)
        return len(reads)

    monkeypatch.setattr(hashes, "CLOCK_TICK", 3600)
    assert [reads_of_one_call() for _ in range(2)] == [1, 1]  # another write might yet get the same time
    monkeypatch.setattr(hashes, "CLOCK_TICK", 0)
    assert [reads_of_one_call() for _ in range(2)] == [1, 0]
    before = file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == before:
        overwrite(file, 3, b"b")  # which keeps its size and its modification time
    assert [reads_of_one_call() for _ in range(2)] == [1, 0]
    next(tmp_path.glob("cache/*/digests/*")).write_text("{")
    assert [reads_of_one_call() for _ in range(2)] == [1, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert [reads_of_one_call() for _ in range(2)] == [1, 1]
