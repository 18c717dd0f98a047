"""Builds the language models' folders, with their own makers' exporters.

The two need different releases of transformers, so each has its requirements file and its run.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.language import DEFAULT_DIR
from benchmarks.language.catalog import ENTRIES, Entry

_GENAI_PRECISIONS = {"genai-int4": "int4", "genai-f32": "fp32"}
_SPREAD = 0.1  # of random weights: at transformers' own 0.02, a model only repeats one token


def _checkpoint(entry: Entry, scratch: Path) -> Path:
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    if entry.repository:
        wanted = ["*.json", "*.txt", "model.safetensors"]
        return Path(snapshot_download(entry.repository, allow_patterns=wanted))
    shape = entry.shape
    config = transformers.AutoConfig.for_model(
        shape.architecture,
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.groups,
        tie_word_embeddings=True,
        initializer_range=_SPREAD,
        bos_token_id=1,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch / "weights")
    # The exporters want a tokenizer, and any will do.
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENTRIES["smollm2-135m"].repository)
    tokenizer.save_pretrained(scratch / "weights")
    return scratch / "weights"


def _export(checkpoint: Path, form: str, folder: Path) -> None:
    if form in _GENAI_PRECISIONS:
        command = ["onnxruntime_genai.models.builder", "-i", checkpoint, "-o", folder, "-e", "cpu"]
        command += ["-p", _GENAI_PRECISIONS[form], "-c", folder.with_name("cache")]
        command += ["--extra_options", "hf_token=false"]
    else:
        command = ["optimum.exporters.onnx", "--task", "text-generation-with-past"]
        command += ["-m", checkpoint, folder]
    subprocess.run([sys.executable, "-m", *command], check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language.export", description=__doc__)
    parser.add_argument("exporter", choices=["genai", "optimum"])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(ENTRIES)}")
    parser.add_argument("--dir", default=DEFAULT_DIR, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.models) - ENTRIES.keys():
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    for name in args.models or ENTRIES:
        home = Path(args.dir).expanduser() / name
        home.mkdir(parents=True, exist_ok=True)
        own = [form for form in ENTRIES[name].forms if form.startswith(args.exporter)]
        if forms := [form for form in own if not (home / form).exists()]:
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                checkpoint = _checkpoint(ENTRIES[name], Path(scratch))
                for form in forms:  # a folder appears only once it is whole
                    _export(checkpoint, form, Path(scratch, form))
                    Path(scratch, form).rename(home / form)


if __name__ == "__main__":
    main()
