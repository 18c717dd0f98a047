"""Tiny language models in the folders that exporters write, and ONNX Runtime's answers."""

import functools
import json

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from onnxite.tools.peer_session import open_session

WORDS, CONTEXT, HEADS, HEAD = 259, 400, 2, 16
WIDTH = HEADS * HEAD
START, END = 256, 257  # after a token for each byte
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
)

_HEADS = "\n".join(
    f"{x}4 = Reshape({x}, split) {x}h = Transpose<perm = [0, 2, 1, 3]>({x}4)" for x in "qkv"
)
_PROJECT = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
_FINISH = "mixed = Add(x, attended) hidden = Tanh(mixed) logits = MatMul(hidden, head)"


def _spelled_out(out="", *, past=True, causal=True, positions=True):
    """A layer as Optimum writes it. The names of what it gives end in `out`."""
    join = "Concat<axis = 2>(past_key_values.0.{0}, {1}h)" if past else "Identity({1}h)"
    return f"""
        length = Shape<start = 1>(input_ids) total = Shape<start = 1>(attention_mask)
        before = Sub(total, length) first = Squeeze(before) end = Squeeze(total)
        queries = Range(first, end, one) keys = Range(zero, end, one)
        words = Gather(embedding, input_ids)
        places = Gather(positions, {"position_ids" if positions else "queries"})
        x = Add(words, places) {_PROJECT} {_HEADS}
        present.0.key{out} = {join.format("key", "k")}
        present.0.value{out} = {join.format("value", "v")}
        turned = Transpose<perm = [0, 1, 3, 2]>(present.0.key{out}) scores = MatMul(qh, turned)
        column = Unsqueeze(queries, second)
        earlier = {"LessOrEqual(keys, column)" if causal else "Equal(zero, zero)"}
        mask4 = Unsqueeze(attention_mask, middle) real = Cast<to = 9>(mask4)
        visible = And(real, earlier) masked = Where(visible, scores, lowest)
        weights = Softmax(masked) heads = MatMul(weights, present.0.value{out})
        rows = Transpose<perm = [0, 2, 1, 3]>(heads) attended = Reshape(rows, joined)
        {_FINISH.replace("logits", f"logits{out}")}"""


def _branch(name, **options):
    results = ", ".join(f"{x}_{name}" for x in ("logits", "present.0.key", "present.0.value"))
    return f"{name} () => ({results}) {{ {_spelled_out(f'_{name}', **options)} }}"


_BODIES = {
    "optimum": _spelled_out(),
    "positionless": _spelled_out(positions=False),
    # As in old exports, the branch with a past is right for one token only.
    "merged": f"""logits, present.0.key, present.0.value = If<
        then_branch = {_branch("later", causal=False)},
        else_branch = {_branch("opening", past=False)}>(use_cache_branch)""",
    "genai": f"""
        x = Gather(embedding, input_ids) {_PROJECT}
        sums = ReduceSum<keepdims = 0>(attention_mask, second) lasts = Sub(sums, one)
        lasts32 = Cast<to = 6>(lasts) total = Shape<start = 1>(attention_mask)
        end = Squeeze(total) end32 = Cast<to = 6>(end)
        attended, present.0.key, present.0.value = com.microsoft.GroupQueryAttention<
            num_heads = {HEADS}, kv_num_heads = {HEADS}, do_rotary = 1, scale = 1.0>
            (q, k, v, past_key_values.0.key, past_key_values.0.value, lasts32, end32, cos, sin)
        {_FINISH}""",
}


@functools.cache
def decoder(kind, dtype=np.float32):
    element = {np.float32: "float", np.float16: "float16"}[dtype]
    cache = lambda name, rows: ", ".join(
        f"{element}[batch, {HEADS}, {rows}, {HEAD}] {name}.0.{x}" for x in ("key", "value")
    )
    inputs = ["int64[batch, length] input_ids", "int64[batch, total] attention_mask"]
    inputs += ["int64[batch, length] position_ids"] * (kind in ("optimum", "merged"))
    inputs += [cache("past_key_values", "past"), *["bool[1] use_cache_branch"] * (kind == "merged")]
    text = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        tiny ({", ".join(inputs)})
        => ({element}[batch, length, {WORDS}] logits, {cache("present", "total")})
        {{ {_BODIES[kind]} }}"""
    model = onnx.parser.parse_model(text.replace(".0.", "_0_"))  # its names cannot hold dots
    model.ParseFromString(model.SerializeToString().replace(b"_0_", b".0."))

    normal = np.random.default_rng(0).standard_normal
    angles = np.arange(CONTEXT)[:, None] * 0.5 ** np.arange(HEAD // 2)
    floats = {name: normal((WIDTH, WIDTH)) * 0.12 for name in ("wq", "wk")}
    floats |= {"wv": normal((WIDTH, WIDTH)) * 0.5, "head": normal((WIDTH, WORDS)), "lowest": -1e4}
    floats |= {"embedding": normal((WORDS, WIDTH)), "positions": normal((CONTEXT, WIDTH))}
    floats |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    constants = {name: np.asarray(x, dtype) for name, x in floats.items()}
    constants |= {"zero": 0, "one": 1, "second": [1], "middle": [1, 2]}
    constants |= {"split": [0, 0, HEADS, HEAD], "joined": [0, 0, WIDTH]}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name)
        for name, x in constants.items()
        if f"{name})" in text or f"{name}," in text
    )
    return model


def write_json(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def write_folder(folder, kind="optimum", file="model.onnx", dtype=np.float32, **defaults):
    """`defaults` go where that kind of folder keeps them."""
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(decoder(kind, dtype), folder / file)
    if kind == "genai":
        model = {"context_length": CONTEXT, "eos_token_id": defaults.pop("eos_token_id", END)}
        model["decoder"] = {"filename": file, "num_hidden_layers": 1, "head_size": HEAD}
        write_json(folder, "genai_config.json", {"model": model, "search": defaults})
    else:
        write_json(folder, "config.json", {"max_position_embeddings": CONTEXT, "eos_token_id": END})
        write_json(folder, "generation_config.json", defaults)
    return folder


def write_tokenizer(folder, template=TEMPLATE):
    """A token for each byte, so that most characters span several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    write_json(folder, "tokenizer_config.json", special | {"chat_template": template})
    return tokenizer


@functools.cache
def _session(kind, dtype):
    import onnxruntime

    return open_session(onnxruntime, decoder(kind, dtype).SerializeToString())


def judged(prompt, count, kind="optimum", dtype=np.float32, choose=lambda x, _: x.argmax()):
    """ONNX Runtime's next tokens. It reads the whole sequence each time, with no cache."""
    session, sequence = _session(kind, dtype), list(prompt)
    for _ in range(count):
        ids = np.array([sequence])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds |= {"position_ids": np.arange(ids.size)[None], "use_cache_branch": np.array([False])}
        empty = np.zeros((1, HEADS, 0, HEAD), dtype)
        (logits,) = session.run(
            ["logits"], {x.name: feeds.get(x.name, empty) for x in session.get_inputs()}
        )
        sequence.append(int(choose(logits[0, -1], sequence)))
    return sequence[len(prompt) :]


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, START, length).tolist()
