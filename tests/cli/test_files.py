"""Ordinary files on the command line."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxite.cli import main
from support.texts import parsed

Image, soundfile = pytest.importorskip("PIL.Image"), pytest.importorskip("soundfile")
PEOPLE = """g (float[n, 1] age, string[n, 1] town) => (float[n, 1] older, string[n, 1] home) {
    older = Add(age, age)
    home = Identity(town)
}"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(command, code=0):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(command))
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return SimpleNamespace(out=out, err=err)

    return call


def save(graph):
    onnx.save(parsed(graph), "model.onnx")


def identity(kind):
    save(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")


def seen(cli, options):
    """What reaches the model."""
    cli(f"run model.onnx {options} -o y.npy")
    return np.load("y.npy")


def picture():
    """40 by 20, and red but for its green middle."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[..., 0], pixels[:, 8:32] = 255, (0, 255, 0)
    Image.fromarray(pixels).save("photo.PNG")
    return pixels


def test_a_picture_is_laid_out_for_the_input(cli):
    pixels = picture()
    identity("uint8[1, h, w, 3]")
    np.testing.assert_array_equal(seen(cli, "-i photo.PNG"), pixels[None])
    identity("float[1, 3, 4, 8]")
    for scales in ("--mean 0.5 --std 0.5,0.25,0.5", "--mean 127.5 --std 127.5,63.75,127.5"):
        np.testing.assert_allclose(seen(cli, f"-i photo.PNG {scales}")[0, :, 2, 4], [-1, 2, -1])
    assert "40x20, resized to 8x4, RGB" in cli("run model.onnx -i photo.PNG").err


def test_a_folder_says_how_to_crop_and_names_the_classes(cli):
    picture()
    save("g (float[n, 3, h, w] x) => (float[n, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }")
    config = {
        "size": {"shortest_edge": 8},
        "crop_pct": 0.8,
        "image_mean": [0, 0, 0],
        "image_std": 0.1,
    }
    Path("preprocessor_config.json").write_text(json.dumps(config))
    Path("config.json").write_text(json.dumps({"id2label": {0: "red", 1: "green", 2: "blue"}}))
    said = cli("run model.onnx -i photo.PNG")
    assert "resized to 20x10, cropped to 8x8" in said.err
    assert said.out.splitlines()[1].startswith("  100.0% green; 0.0% ")
    assert "which is read" in cli("run model.onnx -o config.json", 2).err


def test_a_recording_is_mixed_and_resampled(cli):
    identity("float[1, n]")
    wave = np.sin(np.arange(8000) / 50) / 2
    soundfile.write("a.wav", np.stack([wave, 0 * wave], 1), 8000)
    np.testing.assert_allclose(seen(cli, "-i a.wav")[0], wave / 2, atol=1e-4)
    Path("preprocessor_config.json").write_text('{"sampling_rate": 16000}')
    np.testing.assert_allclose(seen(cli, "-i a.wav")[0, 200:-200:2], wave[100:-100] / 2, atol=1e-3)


def test_texts_are_tokenized_and_pooled(cli):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    save("""g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 2] y)
        <float[3, 2] table = {9, 9, 3, 0, 0, 4}> { y = Gather(table, input_ids) }""")
    assert "needs a tokenizer.json" in cli("run model.onnx --text a", 2).err
    tokenizer.save("tokenizer.json")
    np.testing.assert_allclose(seen(cli, "--text 'a b' --text b --pool mean"), [[0.6, 0.8], [0, 1]])


@pytest.mark.parametrize(
    "text",
    [
        "age,town\n1.5,Ely\n,=Rye\n",
        "\ufeffAGE;id;Town;\r\n\r\n1,5;1;Ely;\r\n;;;\r\nNA;2;=Rye;\r\n",
        "People of 2026\n\ntown\tage\n Ely\t1.5\n=Rye\t\n",
    ],
)
def test_a_csv_is_scored_however_it_was_saved_and_text_stays_text(cli, text):
    save(PEOPLE)
    Path("in.csv").write_bytes(text.encode())
    cli("run model.onnx -i in.csv -o out.csv")
    assert Path("out.csv").read_text() == "older,home\n3.0,Ely\nnan,'=Rye\n"


@pytest.mark.parametrize(
    "text",
    [
        "1,2\n3,4\n",
        "a,b\n1,2\n3,4",
        ",a,b\n7,1,2\n8,3,4",
        "Title,\n\na;b\n1;2\n3;4",
        "T,\na,b\n1,2\n3,4",
    ],
)
def test_a_matrix_may_have_a_header(cli, text):
    identity("float[n, 2]")
    Path("in.csv").write_text(text)
    assert seen(cli, "-i in.csv").tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"age,town\n1,Ely\n2,\n", "column 'town', line 3: a value is missing"),
        (b"age;town\n1,234;Ely\n", "line 2: '1,234' is not a number"),
        (b"age,town\n1,Ely,2\n3,Rye\n", "line 2 has 3 cell(s)"),
        (b"age,town\n1,\xc9ly\n", "not in UTF-8"),
        (b"years,place\n1,Ely\n", "no row names the columns ['age', 'town']"),
        (b"age;town\n1.200;Ely\n", "line 2: the point in '1.200' may be between thousands"),
        (b"\n", "it is empty"),
    ],
)
def test_a_bad_csv_is_refused_with_its_cause(cli, content, cause):
    save(PEOPLE)
    Path("in.csv").write_bytes(content)
    assert cause in cli("run model.onnx -i in.csv -o out.csv", 2).err
    assert not Path("out.csv").exists()


def test_no_row_of_a_matrix_is_lost_in_silence(cli):
    identity("float[n, 2]")
    Path("in.csv").write_text("0,1\n2,3")
    assert "line 1 may be a header or data" in cli("run model.onnx -i in.csv", 2).err
    Path("in.csv").write_text("1,\n,\n3,4")
    assert (
        "2 row(s) from line 1, separated by ',', without 1 empty"
        in cli("run model.onnx -i in.csv").err
    )
    Path("in.csv").write_text("1\n2,3")
    assert "line 1 has 1 cell" in cli("run model.onnx -i in.csv", 2).err
    identity("float[n]")
    Path("in.csv").write_text('x\n1\n""\n3')
    np.testing.assert_array_equal(seen(cli, "-i in.csv"), [1, np.nan, 3])


def test_parquet_json_and_safetensors(cli):
    save(PEOPLE)
    table = pytest.importorskip("pandas").DataFrame({"town": ["Ely"], "age": [2]})
    table.to_parquet("in.parquet")
    table.to_json("records.json", orient="records")
    Path("named.json").write_text('{"age": [[2]], "town": [["Ely"]]}')
    for file in ("in.parquet", "records.json", "named.json"):
        cli(f"run model.onnx -i {file} -o out.json")
        assert json.loads(Path("out.json").read_text()) == {"older": [[4]], "home": [["Ely"]]}
    identity("float[n]")
    pytest.importorskip("safetensors.numpy").save_file({"x": np.ones(2)}, "x.safetensors")
    assert "x: cast from float64 to float32" in cli("run model.onnx -i x.safetensors").err


@pytest.mark.parametrize("suffix", ["jpg", "wav", "json", "parquet", "safetensors"])
def test_a_damaged_file_is_named(cli, suffix):
    pytest.importorskip({"parquet": "pyarrow", "safetensors": "safetensors"}.get(suffix, "json"))
    identity("float[a, b, c]")
    Path(f"bad.{suffix}").write_bytes(b"\xff not that")
    assert f"bad.{suffix}" in cli(f"run model.onnx -i bad.{suffix}", 2).err


def test_the_file_that_ships_is_verified_and_inspected(cli):
    identity("float[n]")
    cli("compile model.onnx -o arm.oxt --target aarch64 --shape x=3")
    said = cli("inspect arm.oxt").out
    assert "aarch64 on linux" in said and "shapes={'x': (3,)}" in said
    cli("compile model.onnx")
    cli("verify model.oxt --against model.onnx")
    save("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    assert "WRONG" in cli("verify model.oxt --against model.onnx", 1).out


def test_a_hub_name_takes_a_revision_and_keeps_the_cause_of_a_failure(cli, monkeypatch):
    hub, _ = map(pytest.importorskip, ("huggingface_hub", "huggingface_hub.errors"))
    identity("float[n]")
    files = {("a/b", "refs/pr/1"): ["model.onnx", "x.txt"], ("a/b", None): ["1.onnx", "2.onnx"]}
    errors = {"a/gated": hub.errors.GatedRepoError, "a/typo": hub.errors.RepositoryNotFoundError}

    def listed(name, revision):
        if name in errors:
            raise errors[name].__new__(errors[name])
        return files[name, revision]

    monkeypatch.setattr(hub, "list_repo_files", listed)
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file, revision: revision and file)
    assert cli("run hf:a/b@refs%2Fpr%2F1").out.startswith("y: float32")
    assert "hf:a/b/1.onnx\n  hf:a/b/2.onnx" in cli("run hf:a/b", 2).err
    assert "it is gated" in cli("run hf:a/gated", 3).err
    assert "no such repository" in cli("run hf:a/typo", 3).err


def test_a_profile_counts_no_padding_and_gives_totals(cli):
    save("""g (float[1, 64, 7, 7] x) => (float[1, 64, 7, 7] y) {
        ["/body/stage.2/pool/MaxPool"] y = MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(x)
    }""")
    found = json.loads(cli("profile model.onnx --seconds 0 --json").out)
    assert sum(kernel["flops"] for kernel in found["kernels"]) <= 2 * 2 * 7 * 64 * 49
    assert all(0 < kernel["of_peak"] <= 1 for kernel in found["kernels"])
    assert ([*found["by_operator"]], [*found["by_layer"]]) == (["MaxPool"], ["/body/stage.2"])
