import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxite
from onnxite.driver import cache, compiler, contents
from support import assert_matches, make_model, random
from support.systems import ON_WINDOWS, posix_only

X = random(512)
RUN = """import sys, numpy as np, onnxite
print(onnxite.compile(sys.argv[1])(np.zeros(512, np.float32))[0], "google.protobuf" in sys.modules,
      any(x in sys.modules for x in ("llvmlite", "onnxite.driver.compiler", "onnxite.symbolic")))"""


def adding(value):
    node = helper.make_node("Add", ["x", "w"], ["y"])
    return make_model([node], {"x": X}, ["y"], {"w": np.arange(512, dtype=np.float32) + value})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Grows with each compile. The compiler's sources are a stand-in, which a test may edit."""
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "source.py").write_text("first")
    monkeypatch.setattr(cache, "_PACKAGE", str(tmp_path / "package"))
    monkeypatch.setattr("onnxite.driver.IMPORTED", time.time_ns() + 10**12)
    seen, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *args: seen.append(args) or build(*args))
    return seen


@pytest.fixture
def path(tmp_path):
    onnx.save(adding(1), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture(params=["recent files", "old files"])
def _ages(request, monkeypatch):
    """A recent file is read each time, and an old one is known by its identity."""
    if request.param == "old files":
        monkeypatch.setattr(contents, "_CLOCK_STEP", -(10**12))


def added(source, **options):
    return onnxite.compile(source, **options)(np.zeros(512, np.float32))[0]


def start(path, prelude=""):
    command = [sys.executable, "-c", prelude + RUN, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def rewrite(path, content):
    """Only ctime tells."""
    before = path.stat()
    assert len(content) == before.st_size
    time.sleep(0.02)
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_racing_processes_fill_it_and_a_hit_imports_no_compiler(path, folder):
    racers = [start(path), start(path)]
    assert [racer.communicate()[0].split()[0] for racer in racers] == ["1.0", "1.0"]
    assert start(path).communicate()[0] == "1.0 False False\n"
    assert cache.usage().models == 1
    assert ON_WINDOWS or folder.stat().st_mode & 0o777 == 0o700


@posix_only
def test_a_kill_in_mid_write_leaves_no_entry_and_is_swept_up(path, folder, builds):
    die = """import os
replace = os.replace
os.replace = lambda a, b: os.kill(os.getpid(), 9) if b.endswith(".oxt") else replace(a, b)
"""
    with start(path, die) as process:
        assert process.wait() == -signal.SIGKILL
    (remains,) = folder.glob("*.partial")
    assert cache.usage().models == 0
    os.utime(remains, (0, 0))
    assert added(path) == 1
    assert not remains.exists()


def test_a_copy_bytes_and_a_proto_hit(path, tmp_path, builds):
    copy = shutil.copy(path, tmp_path / "copy.onnx")
    assert [added(x) for x in (path, copy, path.read_bytes(), adding(1))] == [1] * 4
    assert len(builds) == 1


@pytest.mark.usefixtures("_ages")
def test_an_edit_that_keeps_size_and_mtime_is_seen(path, builds):
    assert [added(path), added(path), len(builds)] == [1, 1, 1]
    rewrite(path, adding(2).SerializeToString())
    assert added(path) == 2


@pytest.mark.usefixtures("_ages")
@pytest.mark.parametrize("form", ["protobuf", "json"])
def test_an_edit_to_external_data_is_seen(path, builds, form):
    onnx.save(adding(1), path, form, save_as_external_data=True, location="data", size_threshold=0)
    assert [added(path), added(path), len(builds)] == [1, 1, 1]
    rewrite(path.with_name("data"), np.full(512, 7, np.float32).tobytes())
    assert added(path) == 7
    path.with_name("data").unlink()
    with pytest.raises(onnxite.ModelError, match="missing"):
        added(path)


@pytest.fixture(params=["a disk", "tmpfs"])
def anywhere(request, tmp_path):
    if request.param == "a disk":
        yield tmp_path
    elif ON_WINDOWS or not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs /dev/shm")
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder)


@pytest.mark.usefixtures("_ages")
def test_weights_edited_through_a_mapping_are_seen(anywhere, builds):
    """Only the first write to a page that is mapped changes the file's times."""
    path = anywhere / "model.onnx"
    onnx.save(adding(1), path, save_as_external_data=True, location="data", size_threshold=0)
    weights = np.memmap(anywhere / "data", np.float32, "r+")
    for value in (2, 3, 4):
        weights[0] = value
        time.sleep(0.02)
        assert [added(path), added(path)] == [value, value]
    assert len(builds) == 3


def test_a_hit_does_not_read_an_old_file_on_a_disk(path, builds, monkeypatch):
    if not contents._make_writes_show(path):
        pytest.skip("the temporary folder is on no disk")
    monkeypatch.setattr(contents, "_CLOCK_STEP", 0)
    added(path)
    monkeypatch.setattr(contents, "open", None, raising=False)
    assert (added(path), len(builds)) == (1, 1)


def test_data_edited_during_its_compile_is_reported(path, builds, monkeypatch):
    onnx.save(adding(1), path, save_as_external_data=True, location="data", size_threshold=0)
    build, edit = compiler.build, lambda: rewrite(path.with_name("data"), bytes(2048))
    monkeypatch.setattr(compiler, "build", lambda *args: edit() or build(*args))
    with pytest.raises(onnxite.ModelError, match="changed while it was being compiled"):
        added(path)


@pytest.mark.usefixtures("_ages")
def test_options_and_the_compilers_code_are_in_the_key(path, tmp_path, builds):
    for options in [{}, {"shapes": {"x": ["n"]}}, {"fast_conv": False}, {"threads": 1}]:
        added(path, **options)
    assert len(builds) == 3
    rewrite(tmp_path / "package" / "source.py", b"other")
    added(path)
    assert len(builds) == 4


def test_a_model_edited_during_its_compile_is_not_stored(path, builds, monkeypatch):
    build = compiler.build
    edit = lambda: rewrite(path, adding(2).SerializeToString())
    monkeypatch.setattr(compiler, "build", lambda *args: edit() or build(*args))
    added(path)
    assert cache.usage().models == 0


def test_a_compiler_edited_since_its_import_stores_nothing(path, builds, monkeypatch):
    monkeypatch.setattr("onnxite.driver.IMPORTED", 0)
    assert (added(path), cache.usage().models) == (1, 0)


@pytest.mark.parametrize("at", [30, 1000, -2048, None])
def test_a_damaged_entry_is_rebuilt(path, folder, builds, at):
    added(path)
    (entry,) = folder.glob("*.oxt")
    content = entry.read_bytes()
    entry.write_bytes(content[:-5] if at is None else content[:at] + b"harm" + content[at + 4 :])
    assert_matches(onnxite.compile(path)(X), X + np.arange(1, 513, dtype=np.float32))
    assert (added(path), len(builds)) == (1, 2)


@pytest.mark.usefixtures("_ages")
def test_damaged_notes_are_worked_out_again(path, folder, builds):
    added(path)
    for note in folder.glob("*.note"):
        note.write_bytes(note.read_bytes()[:-1])
    assert (added(path), len(builds)) == (1, 1)


def test_the_least_recently_used_entry_goes(builds, monkeypatch):
    added(adding(0), cache=False)  # or the runtime's pieces would count, in a new process
    added(adding(1))
    monkeypatch.setenv("ONNXITE_CACHE_BYTES", str(cache.usage().size * 5 // 2))
    assert [added(adding(n)) for n in (2, 1, 3, 1, 3)] == [2, 1, 3, 1, 3]
    assert (len(builds), cache.usage().models) == (4, 2)
    cache.clear()
    assert cache.usage().size == 0


def test_only_the_caches_own_files_are_trimmed_and_cleared(folder, builds, monkeypatch):
    added(adding(1))
    theirs = {folder / name for name in ("mine.oxt", "to-do.note", "download.partial")}
    for file in theirs:
        file.write_text("mine")
        os.utime(file, (0, 0))
    monkeypatch.setenv("ONNXITE_CACHE_BYTES", str(cache.usage().size * 3 // 2))
    assert (added(adding(2)), cache.usage().models) == (2, 1)
    cache.clear()
    assert set(folder.iterdir()) == theirs


@posix_only
def test_a_folder_that_it_refuses_is_not_cleared(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o755)
    (theirs := folder / f"{'0' * 64}.oxt").write_text("named by its hash")
    cache.clear()
    assert (theirs.exists(), cache.usage().models) == (True, 0)


@posix_only
def test_a_folder_that_others_can_write_is_not_used(path, folder, builds):
    added(path)
    folder.chmod(0o777)
    assert (added(path), len(builds)) == (1, 2)


def test_a_folder_that_cannot_be_made_turns_it_off(path, builds, monkeypatch):
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(path / "below-a-file"))
    assert added(path) == 1


@posix_only
def test_a_full_disk_turns_it_off(path, folder):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
    assert start(path, full).communicate()[0].startswith("1.0")
    assert {file.suffix for file in folder.iterdir()} <= {".note", ".piece"}


def test_it_can_be_turned_off(path, folder):
    assert added(path, cache=False) == 1
    assert not folder.parent.exists()


def test_an_entry_that_is_finished_behind_is_there_for_this_process_and_the_next(
    path, builds, monkeypatch
):
    late = """import time, onnxite.driver.cache as cache
cache._WORTH_A_THREAD, write = 0, cache.Entry.write
cache.Entry.write = lambda *args: time.sleep(0.3) or write(*args)
"""
    start(path, late).communicate()
    assert cache.usage().models == 1
    monkeypatch.setattr(cache, "_WORTH_A_THREAD", 0)
    assert (added(adding(2)), added(adding(2)), len(builds)) == (2, 2, 1)
