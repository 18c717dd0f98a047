"""Conversations go through the folder's template and tokenizer."""

import subprocess
import sys

import pytest

import onnxite
from onnxite import InputError, ModelError, UnsupportedError
from support.language import TEMPLATE, judged, write_folder, write_json, write_tokenizer

tokenizers = pytest.importorskip("tokenizers")
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(write_folder(tmp_path))
    return tmp_path


def rendered(folder, messages=HI):
    ids = onnxite.language_model(folder).encode(messages)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.decode(ids, skip_special_tokens=False)


def test_a_chat_is_the_text_of_onnx_runtimes_tokens(folder):
    tokenizer = write_tokenizer(folder)
    tokens = judged(tokenizer.encode("<s>user: Hi</s><s>assistant: ").ids, 40)
    pieces = list(onnxite.language_model(folder).chat(HI, limit=40, stop=()))
    assert "".join(pieces) == tokenizer.decode(tokens) and len(pieces) > 5


def test_a_character_is_held_back_until_it_is_whole(folder):
    model = onnxite.language_model(folder)
    ids = model.encode("aé</s>語🙂")
    assert len(ids) == 11 and list(model.text(ids)) == ["a", "é", "語", "🙂"]
    assert list(model.text(ids[:-1]))[-1] == "\N{REPLACEMENT CHARACTER}"


def test_spaces_between_words_survive(folder):
    words = {"▁one": 0, "▁two": 1, "s": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "s"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert list(onnxite.language_model(folder).text([0, 3, 1, 2, 0])) == [
        "one",
        " two",
        "s",
        " one",
    ]


def test_a_template_may_be_one_of_several_or_a_file(folder):
    write_tokenizer(
        folder, [{"name": "a", "template": "A"}, {"name": "default", "template": TEMPLATE}]
    )
    assert rendered(folder) == "<s>user: Hi</s><s>assistant: "
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "  {% break %}\n{% endfor %}{{ strftime_now('%%') }}{{ pad_token }}"
    )
    write_json(folder, "special_tokens_map.json", {"pad_token": "_"})
    message = {"role": "user", "content": "<é>"}
    assert rendered(folder, [message, message]) == '{"role": "user", "content": "<é>"}%_'


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, ModelError, "no chat template"),
        ("{% for %}", ModelError, "template .* is broken"),
        ("{{ messages[0].content + 1 }}", ModelError, "template .* failed"),
        ("{{ messages.__class__.__name__ }}", ModelError, "unsafe"),
        ("{{ messages.append(1) }}", ModelError, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", InputError, "roles must alternate"),
    ],
)
def test_a_templates_failure_is_explained(folder, template, error, message):
    write_tokenizer(folder, template)
    with pytest.raises(error, match=message):
        onnxite.language_model(folder).chat(HI)


@pytest.mark.parametrize(
    "messages", [[], "Hi", HI[0], ["Hi"], [{"role": "user"}], [{"role": "a", "content": "\udcff"}]]
)
def test_bad_messages_are_refused(folder, messages):
    with pytest.raises(InputError, match=r"messages|Unicode"):
        onnxite.language_model(folder).chat(messages)


def test_a_broken_or_missing_tokenizer_is_named(folder):
    model = onnxite.language_model(folder)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match=r"tokenizer\.json .* not a tokenizer"):
        model.chat(HI)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"tokenizer\.json .* missing"):
        model.chat(HI)


@pytest.mark.parametrize("module", ["tokenizers", "jinja2.sandbox"])
def test_text_says_which_package_it_needs(folder, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnsupportedError, match="pip install"):
        onnxite.language_model(folder).chat(HI)


def test_tokens_from_a_warm_cache_need_neither_the_extra_nor_the_compiler(folder):
    script = f"""
import sys, onnxite
list(onnxite.language_model({str(folder)!r}).tokens([1], limit=2, top_k=5))
print(*sorted({{"tokenizers", "jinja2", "onnx", "llvmlite"}} & sys.modules.keys()))"""
    said = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert said[1].split() == []
