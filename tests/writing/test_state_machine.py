"""Any sequence of changes and crashes, against a list."""

import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import epistore
from epistore.writing import joining
from tests.expected import Expected, assert_holds
from tests.stores import episode, record, write
from tests.writing.faulty_disk import FaultyDisk

codecs = st.sampled_from(["raw", "zstd", "lz4"])
lengths = st.lists(st.integers(1, 4), min_size=1, max_size=3)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp()).resolve()
        self.path = self.folder / "store"
        self.disk = FaultyDisk()
        self.patch = mock.patch("epistore.format.disk.os", self.disk)
        self.patch.start()
        self.joins = mock.patch.multiple(joining, _PARTS_PER_JOIN=2, _GRACE_SECONDS=0)
        self.joins.start()
        self.count = 0
        self.committed, self.added, self.readers = [], [], []
        self.writer, self.holders = None, []
        epistore.Writer(self.path).close()

    def teardown(self):
        self.close()
        self.patch.stop()
        self.joins.stop()
        shutil.rmtree(self.folder)

    def new(self, length):
        self.count += 1
        fields = episode(self.count, length, size=2) | {"words": [str(self.count)] * length}
        final = {"observations": np.full(3, self.count / 2)} if self.count % 3 else {}
        return Expected(fields, final, {"count": self.count})

    @rule(length=st.integers(1, 4), codec=codecs)
    def add(self, length, codec):
        self.writer = self.writer or epistore.Writer(self.path, codec, append=True)
        self.added.append(new := self.new(length))
        self.writer.add(new.fields, new.attrs, new.final)

    @rule(lengths=lengths, codec=codecs)
    def record(self, lengths, codec):
        self.writer = self.writer or epistore.Writer(self.path, codec, append=True)
        for length in lengths:
            record(self.writer, new := self.new(length))
            self.committed, self.added = [*self.committed, *self.added, new], []

    @precondition(lambda self: self.committed)
    @rule(number=st.integers(0, 8), is_trimmed=st.booleans())
    def edit(self, number, is_trimmed):
        self.close()
        old = self.committed[number := number % len(self.committed)]
        steps = slice(-1 if is_trimmed else None, None)
        epistore.edit(self.path, attrs={number: {"label": self.count}}, trim={number: steps})
        fields = {name: rows[steps] for name, rows in old.fields.items()}
        new = Expected(fields, old.final, old.attrs | {"label": self.count})
        self.committed = [new if each is old else each for each in self.committed]

    @precondition(lambda self: self.committed)
    @rule()
    def lose_the_record_and_repair(self):
        self.close()
        (self.path / "zarr.json").write_bytes(b"")
        epistore.repair(self.path)

    @precondition(lambda self: self.writer)
    @rule()
    def commit(self):
        self.writer.commit()
        self.committed, self.added = self.committed + self.added, []

    @rule()
    def close(self):
        if self.writer:
            self.writer.close()
        self.committed, self.added, self.writer = self.committed + self.added, [], None

    @rule(power_cut=st.booleans())
    def crash(self, power_cut):
        self.disk.copy_as_after_a_crash(self.path, self.folder / "crashed", power_cut)
        if self.writer:
            self.writer.__exit__(KeyboardInterrupt)
        shutil.rmtree(self.path)
        (self.folder / "crashed").rename(self.path)
        self.added, self.writer = [], None
        for store, _ in self.readers:  # the copy has other files, which they must hold anew
            self.holders.append(pickle.loads(pickle.dumps(store)))

    @rule(lengths=lengths, codec=codecs, overwrite=st.booleans())
    def ingest(self, lengths, codec, overwrite):
        self.close()
        new = [self.new(length) for length in lengths]
        episodes = [epistore.Episode(e.fields, e.attrs, e.final) for e in new]
        epistore.ingest(episodes, self.path, codec=codec, append=not overwrite, overwrite=overwrite)
        self.committed = new if overwrite else self.committed + new

    @rule(lengths=lengths, codec=codecs)
    def merge(self, lengths, codec):
        self.close()
        new = [self.new(length) for length in lengths]
        write(self.folder / "other", new, codec, per_part=2)
        epistore.merge([self.folder / "other"], self.path, append=True)
        shutil.rmtree(self.folder / "other")
        self.committed = self.committed + new

    @rule(drop=st.sets(st.integers(1, 8), max_size=3))
    def compact(self, drop):
        self.close()
        epistore.compact(self.path, drop=[i for i in drop if i < len(self.committed)])
        self.committed = [each for i, each in enumerate(self.committed) if i not in drop]

    @rule()
    def clean(self):
        self.close()
        epistore.clean(self.path)
        epistore.verify(self.path)
        self.readers = []

    @rule()
    def open_a_reader(self):
        self.readers = [*self.readers[-1:], (epistore.open(self.path), self.committed)]

    @invariant()
    def everyone_sees_their_own_commit(self):
        assert_holds(epistore.open(self.path), self.committed)
        for store, expected in self.readers:
            assert_holds(pickle.loads(pickle.dumps(store)), expected)


TestStoreMachine = StoreMachine.TestCase
# Shrinking a failure of this many file operations takes longer than a test may.
TestStoreMachine.settings = settings(
    max_examples=40, stateful_step_count=20, phases=[Phase.generate]
)
