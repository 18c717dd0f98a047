"""The benchmark's check of greedy tokens can fail."""

import pytest

import onnxite
from benchmarks.cli import main
from support.language import write_folder, write_tokenizer

pytest.importorskip("tokenizers")


def test_the_check_counts_the_tokens_that_agree(tmp_path, capsys, monkeypatch):
    write_tokenizer(write_folder(tmp_path))
    command = ["language-check", str(tmp_path / "model.onnx")]
    assert main(command) == 0
    assert "tokens 100, batch 100, run loop 100" in capsys.readouterr().out

    tokens = onnxite.LanguageModel.tokens
    spoilt = lambda *args, **options: (x + (i == 7) for i, x in enumerate(tokens(*args, **options)))
    monkeypatch.setattr(onnxite.LanguageModel, "tokens", spoilt)
    assert main(command) == 1
    assert "tokens 7, batch 100" in capsys.readouterr().out
