"""The language models, and the forms in which each is kept: DIR/MODEL/FORM."""

from dataclasses import dataclass

INT4 = "genai-int4"  # what Onnxite and onnxruntime-genai are timed on
GGUF = "q4_0.gguf"


@dataclass(frozen=True)
class Shape:
    """Of a decoder with grouped attention, a gated feed-forward layer and a tied embedding."""

    architecture: str  # as both transformers and GGUF name it
    layers: int
    width: int
    inner: int
    heads: int
    groups: int
    vocabulary: int
    has_biases: bool = False  # on the queries, keys and values

    @property
    def cache_width(self) -> int:
        return self.width // self.heads * self.groups


@dataclass(frozen=True)
class Entry:
    forms: tuple[str, ...]
    shape: Shape | None = None
    repository: str | None = None  # or else it has seeded random weights


ENTRIES = {
    "smollm2-135m": Entry(
        (INT4, "genai-f32", "optimum"),
        Shape("llama", 30, 576, 1536, 9, 3, 49152),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "qwen2.5-0.5b": Entry((INT4,), Shape("qwen2", 24, 896, 4864, 14, 2, 151936, has_biases=True)),
    "qwen2-small": Entry(
        ("genai-f32", "optimum"), Shape("qwen2", 4, 256, 704, 4, 2, 49152, has_biases=True)
    ),
    "distilgpt2": Entry(("optimum",), repository="distilbert/distilgpt2"),
}
TIMED = [name for name, entry in ENTRIES.items() if INT4 in entry.forms]
