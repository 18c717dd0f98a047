"""No job destroys a file that it reads, or one of the user's that they did not name."""

import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxite
from onnxite.cli import common, main
from onnxite.cli.given import Given
from onnxite.driver import compiler
from onnxite.export import destinations
from onnxite.profiling import peaks
from support import make_model, random
from support.systems import ON_WINDOWS, posix_only

X = random(512)
RELEASED = Path(__file__).parents[1] / "artifacts" / "released" / "export"
LIBRARIES = ["lib.dll", "lib.lib"] if ON_WINDOWS else ["liblib.a", "liblib.so"]
EXPORTED = ["lib.weights", *LIBRARIES, "lib.h", "example.c"]
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    model = make_model(nodes, {"x": X}, ["y"], {"w": X})
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.weights")
    np.savez("d.npz", x=X)
    os.mkdir("set")
    onnx.save_tensor(numpy_helper.from_array(X), "set/input_0.pb")
    os.link("model.onnx", "hard.npz")
    if not ON_WINDOWS:
        os.symlink("model.weights", "soft.npz")
        os.symlink(".", "here")


def linked(*values):
    return pytest.param(*values, marks=posix_only)


def status(command):
    with pytest.raises(SystemExit) as ended:
        main(command.split())
    return ended.value.code


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refuses(capsys, monkeypatch):
    """Asserts that a command stops before it compiles, and leaves every file as it was."""

    def check(command, cause):
        before = everything()
        with monkeypatch.context() as patch:
            patch.setenv("ONNXITE_CACHE_DIR", os.devnull)
            patch.setattr(compiler, "build", None)
            assert status(command) == common.Exit.USAGE
        assert cause in capsys.readouterr().err
        assert everything() == before

    return check


@pytest.mark.parametrize(
    "command",
    [
        "export model.onnx -o .",
        linked("export . -o here"),
        "compile model.onnx -o model.weights",
        linked("compile model.onnx -o soft.npz"),
        linked("compile here/model.onnx -o hard.npz"),
        "profile model.onnx --trace model.onnx",
        "profile model.onnx --html model.weights",
        "profile model.onnx -i d.npz --html set/../d.npz",
        "run model.onnx -i x=d.npz -o d.npz",
        "run model.onnx -i set -o set/input_0.pb",
        linked("run model.onnx -o soft.npz"),
        "run model.onnx -o hard.npz",
    ],
)
def test_what_a_command_reads_is_not_written_over(command, refuses):
    refuses(command, "which is read")


def test_nor_is_an_artifact(refuses):
    assert status("compile model.onnx") == 0
    refuses("profile model.oxt --trace model.oxt", "which is read")
    refuses("compile model.oxt", "which is read")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        linked("profile model.onnx --trace out --html here/out", "is also the output 'out'"),
        ("compile model.onnx -o set", "not a regular file"),
        ("run model.onnx -o nowhere/y.npz", "folder does not exist"),
        ("export model.onnx -o d.npz", "not a folder"),
    ],
)
def test_an_output_that_cannot_be_is_refused_at_once(command, cause, refuses):
    refuses(command, cause)


@pytest.mark.parametrize("name", ["model.onnx", "model.weights", linked("soft.npz"), "hard.npz"])
def test_a_model_is_not_saved_over_its_source(name, tmp_path, monkeypatch):
    model, before = onnxite.compile("model.onnx"), everything()
    with monkeypatch.context() as patch:
        patch.chdir("set")
        for saved in (model, pickle.loads(pickle.dumps(model))):
            with pytest.raises(onnxite.InputError, match="which is read"):
                saved.save(tmp_path / name)
    assert everything() == before


@posix_only
def test_the_default_artifact_replaces_only_an_artifact_and_keeps_its_mode(refuses):
    Path("model.oxt").write_bytes(b"PK: an extension of LibreOffice")
    refuses("compile model.onnx", "not as Onnxite wrote it")
    assert status("compile model.onnx -o model.oxt") == 0
    os.chmod("model.oxt", 0o640)
    assert status("compile model.onnx") == 0
    assert os.stat("model.oxt").st_mode & 0o777 == 0o640


@pytest.mark.parametrize("content", [b"", b"/* the user's own */\n" * 9])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_does_not_replace_a_users_file(name, content, refuses):
    Path(name).write_bytes(content)
    refuses("export model.onnx -o . --name lib", f"'{name}': the file there is not as Onnxite")


@needs_cc
def test_an_export_replaces_an_earlier_one_and_keeps_its_modes():
    assert status("export model.onnx -o . --name lib") == 0
    for name in EXPORTED:
        os.chmod(name, 0o700)
    before = Path("lib.h").read_text(), Path("example.c").read_text()
    assert status("export model.onnx -o . --name lib --shape x=n") == 0
    assert {os.stat(name).st_mode & 0o777 for name in EXPORTED} == {0o700}
    assert Path("lib.h").read_text() != before[0] and Path("example.c").read_text() != before[1]


@needs_cc
@pytest.mark.parametrize(
    "feeds",
    [{}, {"x": np.array(True)}, {"*/ é\n": np.zeros((1, 2), np.float16), "int": np.arange(3)}],
)
def test_an_export_of_any_signature_is_known_again(feeds):
    nodes = [helper.make_node("Identity", [name], [f"{name}!"]) for name in [*feeds, "w"]]
    outputs = [node.output[0] for node in nodes]
    onnx.save(make_model(nodes, feeds, outputs, {"w": X}, symbolic=feeds), "odd.onnx")
    assert status("export odd.onnx -o build") == 0
    assert len(destinations(Path("build"), "odd")) == len(EXPORTED)


@needs_cc
def test_an_export_replaces_one_of_the_first_release():
    shutil.copytree(RELEASED, "build")
    assert status("export model.onnx -o build --name names") == 0
    for file in RELEASED.iterdir():
        assert Path("build", file.name).read_bytes() != file.read_bytes()


@needs_cc
@pytest.mark.parametrize(
    "edit", [("argv[2]) : 256;", 'argv[2]) : 256;\n    puts("");'), (": 256", ": 9"), ("1;", "2;")]
)
def test_an_edited_example_is_left_to_the_user(edit, capsys):
    example = Path(shutil.copytree(RELEASED, "build"), "example.c")
    example.write_text(edited := example.read_text().replace(*edit))
    assert status("export model.onnx -o build --name names") == 0
    assert example.read_text() == edited and "left as it is" in capsys.readouterr().out


@needs_cc
def test_a_header_or_an_archive_that_the_user_added_to_is_theirs(refuses):
    shutil.copytree(RELEASED, "build")
    with open("build/names.h", "a") as header:
        header.write("int mine(void);\n")
    refuses("export model.onnx -o build --name names", "names.h")
    subprocess.run(["ar", "qS", "build/libnames.a", "d.npz"], check=True)
    refuses("export model.onnx -o build --name names", "libnames.a")


@needs_cc
def test_a_comment_in_a_struct_or_a_library_linked_again_is_the_users(refuses):
    header = Path(shutil.copytree(RELEASED, "build"), "names.h")
    header.write_text(header.read_text().replace("    /* a:", "    /* mine: a note */\n    /* a:"))
    refuses("export model.onnx -o build --name names", "names.h")
    Path("mine.c").write_text("int names_mine(void) { return 1; }")
    archive = "-Wl,--whole-archive build/libnames.a -Wl,--no-whole-archive"
    link = f"cc -shared -fPIC mine.c {archive} -Wl,-soname,libnames.so -o build/libnames.so"
    subprocess.run(link.split(), check=True)
    refuses("export model.onnx -o build --name names", "libnames.so")


def test_a_report_shows_no_loops_of_another_version(monkeypatch, capsys):
    run_once = Given.run_once
    monkeypatch.setattr(Given, "run_once", lambda *a: (-X).tofile("model.weights") or run_once(*a))
    monkeypatch.setattr(peaks, "measure", lambda _: peaks.Peaks(100, ((1, 20),)))
    assert status("profile model.onnx --seconds 0 --html page.html") == common.Exit.BAD_MODEL
    assert "has changed" in capsys.readouterr().err
