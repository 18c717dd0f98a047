"""`onnxite chat`, called as a user would."""

import io
import re

import pytest

import onnxite
from onnxite.cli import main
from support.language import CONTEXT, END, judged, write_folder, write_tokenizer

pytest.importorskip("tokenizers")


@pytest.fixture
def tokenizer(tmp_path):
    return write_tokenizer(write_folder(tmp_path))


@pytest.fixture
def chat(capsys, monkeypatch, tmp_path, tokenizer):
    def call(*arguments, typed="", code=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as ended:
            main(["chat", str(tmp_path), *arguments])
        said = capsys.readouterr()
        assert ended.value.code == code, said.err
        return said

    return call


def answer(tokenizer, text, count):
    tokens = judged(tokenizer.encode(f"{text}<s>assistant: ").ids, count)
    assert END not in tokens
    return tokenizer.decode(tokens)


def shown(text):
    """A model's control characters must not reach the terminal."""
    is_control = lambda x: (x < " " and x not in "\t\n") or "\x7f" <= x <= "\x9f"
    return "".join(repr(x)[1:-1] if is_control(x) else x for x in text) + "\n"


def test_a_prompt_is_answered_once_with_its_speed(chat, tokenizer):
    said = chat("--prompt", "Hi", "--system", "Be brief", "--limit", "20", typed="unread\n")
    assert said.out == shown(answer(tokenizer, "<s>system: Be brief</s><s>user: Hi</s>", 20))
    assert re.fullmatch(r"\[20 tokens, [\d.]+ tokens/s, the first after [\d.]+ s\]\n", said.err)


def test_a_conversation_remembers_its_turns(chat, tokenizer):
    first = answer(tokenizer, "<s>user: One</s>", 6)
    second = answer(tokenizer, f"<s>user: One</s><s>assistant: {first}</s><s>user: Two</s>", 6)
    assert chat("--limit", "6", typed="One\n\nTwo\n").out == shown(first) + shown(second)


def test_sampling_follows_the_seed(chat):
    options = "-p Hi --limit 20 --temperature 5 --top-k 30 --top-p 0.9 --min-p 0.01 --seed"
    answers = [chat(*options.split(), seed).out for seed in "112"]
    assert answers[0] == answers[1] != answers[2]


def test_an_interrupt_ends_the_answer_and_not_the_conversation(chat, monkeypatch):
    def interrupted(self, ids, **options):
        yield from self.encode("ok")
        raise KeyboardInterrupt

    monkeypatch.setattr(onnxite.LanguageModel, "tokens", interrupted)
    assert chat(typed="One\nTwo\n").out == "ok\nok\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "x" * CONTEXT], f"context holds {CONTEXT}"),
        (["-p", " "], "empty"),
        (["--top-p", "2"], "top_p must be"),
        (["--temperature", "nan"], "temperature must be"),
        (["--precision", "int3"], "precision"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_bad_request_is_one_line(chat, arguments, message):
    assert re.fullmatch(f"error: .*{message}.*\n", chat(*arguments, code=2).err)


def test_a_folder_that_cannot_chat_is_one_line(chat, tmp_path):
    (tmp_path / "tokenizer_config.json").unlink()
    assert re.fullmatch("error: .* no chat template.*\n", chat("-p", "Hi", code=3).err)
