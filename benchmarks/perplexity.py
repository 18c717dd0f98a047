"""SmolLM2's perplexity on a text at each precision, beside llama.cpp's on the same weights."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import onnxite
from benchmarks.workloads import ZooModel
from benchmarks.zoo.core import SMOLLM

CONTEXT = 512  # as llama-perplexity does, the second half of each window is scored


def _write_gguf(path: Path) -> None:
    config = json.loads(SMOLLM.file("config.json").read_text())
    words = json.loads(SMOLLM.file("tokenizer.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(words["model"]["vocab"], key=words["model"]["vocab"].get))
    writer.add_token_merges(words["model"]["merges"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(SMOLLM.file("model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # it rotates neighbours, and not halves
            halves = weights.reshape(count, 2, -1, weights.shape[-1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def of_llama(programs: Path, text: Path, windows: int) -> Iterator[tuple[str, float]]:
    def run(program: str, *arguments: object) -> str:
        command = [str(x) for x in (programs / program, *arguments)]
        done = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
        return done.stdout + done.stderr

    with tempfile.TemporaryDirectory() as folder:
        files = {kind: Path(folder, kind) for kind in ("F32", "Q4_0")}
        _write_gguf(files["F32"])
        run("llama-quantize", files["F32"], files["Q4_0"], "Q4_0")
        for kind, file in files.items():
            sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks", windows
            said = run("llama-perplexity", "-m", file, "-f", text, *sizes, "--no-escape")
            yield f"llama.cpp {kind}", float(re.findall(r"PPL = ([\d.]+)", said)[-1])


def of_ours(model: ZooModel, precision: str, tokens: Sequence[int], windows: int) -> float:
    compiled = onnxite.compile(model.path, precision=precision, outputs=["logits"], cache=False)
    empty = {name: x for name, x in model.workload(0).feeds.items() if x.size == 0}
    losses = []
    for ids in np.reshape(tokens[: windows * CONTEXT], (windows, 1, CONTEXT)):
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds["position_ids"] = np.arange(CONTEXT)[None]
        logits = compiled.run(feeds | empty)["logits"][0, CONTEXT // 2 : -1]
        logits -= logits.max(1, keepdims=True)
        chosen = logits[np.arange(len(logits)), ids[0, CONTEXT // 2 + 1 :]]
        losses.append(np.log(np.exp(logits).sum(1)) - chosen)
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def report(
    model: ZooModel, text: Path, precisions: Sequence[str], windows: int, programs: Path | None
) -> None:
    tokenizer = Tokenizer.from_file(str(SMOLLM.file("tokenizer.json")))
    tokens = tokenizer.encode(text.read_text()).ids
    windows = min(windows, len(tokens) // CONTEXT)
    print(f"| {windows} windows of {CONTEXT} tokens | Perplexity |\n|---|--:|")
    for precision in precisions:
        print(f"| {precision} | {of_ours(model, precision, tokens, windows):.3f} |", flush=True)
    for name, value in of_llama(programs, text, windows) if programs else ():
        print(f"| {name} | {value:.3f} |", flush=True)
