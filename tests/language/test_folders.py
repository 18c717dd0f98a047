"""Each exporter's folder opens, with its defaults; and any other is explained."""

import shutil

import numpy as np
import onnx
import pytest

import onnxite
from onnxite import InputError, ModelError, RunError, UnsupportedError
from onnxite.language.folder import Folder
from support.language import CONTEXT, WORDS, decoder, judged, write_folder, write_json
from support.texts import parsed

PROMPT = [5, 6, 7]


def greedy(name, **options):
    return list(onnxite.language_model(name, **options).tokens(PROMPT, limit=8, stop=()))


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("model.onnx onnx/model.onnx", "model.onnx"),
        ("onnx/model_q4.onnx onnx/model.onnx onnx/model_fp16.onnx", "onnx/model.onnx"),
        ("onnx/model_quantized.onnx onnx/model_q4.onnx", "onnx/model_q4.onnx"),
        ("decoder_model.onnx decoder_model_merged.onnx", "decoder_model_merged.onnx"),
    ],
)
def test_the_most_exact_usual_file_is_chosen(tmp_path, files, chosen):
    (tmp_path / "onnx").mkdir()
    for file in files.split():
        (tmp_path / file).touch()
    assert Folder.named(tmp_path).model(None) == tmp_path / chosen


def test_a_named_file_has_the_folder_above_onnx(tmp_path):
    write_folder(tmp_path, file="onnx/model_fp16.onnx", dtype=np.float16)
    (tmp_path / "onnx/model.onnx").touch()
    model = onnxite.language_model(tmp_path / "onnx/model_fp16.onnx")
    assert (model.context, model.vocabulary) == (CONTEXT, WORDS)
    assert list(model.tokens(PROMPT, limit=8)) == judged(PROMPT, 8, dtype=np.float16)


def test_genais_names_are_followed(tmp_path):
    content = decoder("genai").SerializeToString()
    renamed = {"input_ids": "the_words", "logits": "scores", "past_key_values": "what_came_first"}
    for usual, own in renamed.items():
        content = content.replace(usual.encode(), own.encode())
    (tmp_path / "tiny.onnx").write_bytes(content)
    inputs = {f"past_{x}_names": f"what_came_first.%d.{x}" for x in ("key", "value")}
    outputs = {f"present_{x}_names": f"present.%d.{x}" for x in ("key", "value")}
    config = {"filename": "tiny.onnx", "num_hidden_layers": 1}
    config["inputs"] = inputs | {"input_ids": "the_words"}
    config["outputs"] = outputs | {"logits": "scores"}
    write_json(tmp_path, "genai_config.json", {"model": {"decoder": config}})
    assert greedy(tmp_path) == judged(PROMPT, 8, "genai")


@pytest.mark.parametrize("kind", ["optimum", "genai"])
def test_a_folders_defaults_hold_until_a_call_says_otherwise(tmp_path, kind):
    def tokens(folder, **options):
        return list(onnxite.language_model(folder).tokens(PROMPT, seed=1, limit=12, **options))

    best = judged(PROMPT, 12, kind)
    plain = write_folder(tmp_path / "plain", kind, top_k=1, eos_token_id=[best[4], 999])
    assert tokens(plain) == best[: best.index(best[4])]
    filters = {"temperature": 4.0, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5}
    warm = write_folder(tmp_path / "warm", kind, do_sample=True, **filters)
    assert tokens(warm, stop=()) == tokens(plain, stop=(), **filters) != best
    assert tokens(warm, stop=(), temperature=0, repetition_penalty=1) == best
    assert tokens(plain, stop=(), temperature=4.0) != best


def test_precision_reaches_the_compile(tmp_path):
    model = onnxite.language_model(write_folder(tmp_path), threads=1, precision="int8")
    assert (model.model.precision, model.model.threads) == ("int8", 1)
    assert next(model.tokens(PROMPT)) == judged(PROMPT, 1)[0]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("a/b", "onnx/model.onnx"),
        ("hf:a/b/onnx/model_q4.onnx", "onnx/model_q4.onnx"),
        ("hf:a/b/cpu/int4", "cpu/int4/tiny.onnx"),
    ],
)
def test_only_what_is_needed_comes_from_the_hub(tmp_path, monkeypatch, name, model):
    hub = pytest.importorskip("huggingface_hub")
    remote, local = tmp_path / "remote", tmp_path / "local"
    write_folder(remote, file="onnx/model_q4.onnx")
    write_folder(remote / "cpu/int4", "genai", "tiny.onnx")
    whole = onnx.load(remote / "onnx/model_q4.onnx")
    onnx.save(whole, remote / "onnx/model.onnx", save_as_external_data=True, location="weights")
    (remote / "model.safetensors").touch()
    listed = lambda top: [x.relative_to(top).as_posix() for x in top.rglob("*") if x.is_file()]

    def download(repository, file, revision):
        if not ({"a/b": remote}[repository] / file).exists():
            raise hub.errors.EntryNotFoundError(file)
        (local / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / file, local / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    assert greedy(name) == judged(PROMPT, 8, "genai" if "cpu" in name else "optimum")
    large = {file for file in listed(local) if not file.endswith(".json")}
    assert large == {model, *["onnx/weights"] * (name == "a/b")}
    with pytest.raises(ModelError, match=r"cannot fetch .* of a/absent"):
        onnxite.language_model("a/absent")


@pytest.mark.parametrize(
    ("file", "content", "error", "message"),
    [
        ("config.json", "{", ModelError, "config.json of .* is not JSON"),
        ("config.json", "[]", ModelError, "must hold a JSON object"),
        ("config.json", "\udcff", ModelError, "cannot be read"),
        ("config.json", '{"n_positions": "long"}', ModelError, "n_positions must be a positive"),
        ("config.json", '{"eos_token_id": "x"}', ModelError, "config.json .* stop token"),
        ("config.json", '{"is_encoder_decoder": true}', UnsupportedError, "encoder-decoder"),
        ("generation_config.json", '{"top_p": 2}', ModelError, "generation_config.* top_p"),
        ("genai_config.json", '{"model": 1}', ModelError, "model must be an object"),
        ("genai_config.json", '{"model": {"encoder": {"a": 1}}}', UnsupportedError, "encoder-"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "a"}}}', ModelError, "has no a"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../a"}}}', ModelError, "outsi"),
        ("model.onnx", "version https://git-lfs", ModelError, "Git LFS"),
    ],
)
def test_a_broken_file_is_named(tmp_path, file, content, error, message):
    (write_folder(tmp_path) / file).write_text(content, errors="surrogateescape")
    with pytest.raises(error, match=message):
        onnxite.language_model(tmp_path)


def test_what_is_no_language_model_is_explained(tmp_path):
    with pytest.raises(ModelError, match="no such folder"):
        onnxite.language_model(tmp_path / "absent")
    with pytest.raises(ModelError, match="no ONNX model"):
        onnxite.language_model(tmp_path)
    onnx.save(parsed("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    with pytest.raises(ModelError, match=r"name one, such as .*relu\.onnx"):
        onnxite.language_model(tmp_path)
    with pytest.raises(ModelError, match="not a language model"):
        onnxite.language_model(tmp_path / "relu.onnx")


def test_an_input_that_tokens_cannot_give_is_named(tmp_path):
    content = decoder("optimum").SerializeToString().replace(b"position_ids", b"pixel_values")
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UnsupportedError, match="pixel_values"):
        onnxite.language_model(tmp_path)


@pytest.mark.parametrize("options", [{"threads": 0}, {"precision": "int3"}])
def test_a_bad_option_is_not_blamed_on_the_model(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        onnxite.language_model(write_folder(tmp_path), **options)


def test_a_model_that_gives_nan_is_reported(tmp_path):
    model = onnx.load(write_folder(tmp_path) / "model.onnx")
    head = next(x for x in model.graph.initializer if x.name == "head")
    head.raw_data = np.float32(np.nan).tobytes() + head.raw_data[4:]
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(RunError, match="NaN"):
        greedy(tmp_path)
