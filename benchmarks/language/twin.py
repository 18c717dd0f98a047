"""A model's shape as llama.cpp's own Q4_0, with random weights: their values cost no time."""

import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.language.catalog import Shape

_CONTEXT = 32768
_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, inner = shape.width, shape.inner
    projections = {"attn_q": width, "attn_k": shape.cache_width, "attn_v": shape.cache_width}
    layer = {f"{name}.weight": (size, width) for name, size in projections.items()}
    layer |= {f"{name}.bias": (size,) for name, size in projections.items() if shape.has_biases}
    layer |= {"attn_output.weight": (width, width), "ffn_down.weight": (width, inner)}
    layer |= {f"ffn_{name}.weight": (inner, width) for name in ("gate", "up")}
    layer |= {f"{name}_norm.weight": (width,) for name in ("attn", "ffn")}
    ends = {"token_embd.weight": (shape.vocabulary, width), "output_norm.weight": (width,)}
    return ends | {f"blk.{n}.{name}": x for n in range(shape.layers) for name, x in layer.items()}


def write_twin(shape: Shape, path: Path) -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        wide, narrow = Path(scratch, "wide"), Path(scratch, "narrow")
        writer = gguf.GGUFWriter(wide, shape.architecture)
        writer.add_context_length(_CONTEXT)
        writer.add_embedding_length(shape.width)
        writer.add_block_count(shape.layers)
        writer.add_feed_forward_length(shape.inner)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.groups)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_dimension_count(shape.width // shape.heads)
        writer.add_vocab_size(shape.vocabulary)
        writer.add_tokenizer_model("none")
        for name, dims in _tensors(shape).items():
            writer.add_tensor(name, rng.standard_normal(dims, np.float32) * 0.03 + ("norm" in name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        llama_cpp.llama_log_set(_QUIET, None)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), options):
            raise RuntimeError(f"llama.cpp could not quantize {path}")
        narrow.rename(path)
