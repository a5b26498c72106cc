"""The files that lie around a model's weights."""

import json
from pathlib import Path

TOKENIZER_CODE = """\
from transformers import PreTrainedTokenizerFast

from .spelling import respell


class OurTokenizer(PreTrainedTokenizerFast):
    def greet(self):
        return respell("hello")
"""
CODE = {
    "tokenization_ours.py": TOKENIZER_CODE,
    "spelling.py": "from .letters import upper\n\nrespell = upper\n",
    "letters.py": "upper = str.upper\n",
}
KNOWN = {
    "LICENSE": "terms",
    "NOTICE.txt": "notice",
    "README.md": "card",
    "preprocessor_config.json": "{}",
    "additional_chat_templates/tools.jinja": "tools",
}
OTHER = {"figures/deep/ä [1].png": "picture", "inference/generate.py": "", "notes": "", "a.pt": "a"}
COPIES = [
    "consolidated.safetensors",
    "consolidated.safetensors.index.json",
    "model.fp16.safetensors",
    "pytorch_model-00001-of-00002.bin",
    "pytorch_model.bin.index.json",
    "tiny-q4.gguf",
    "original/consolidated.00.pth",
    "original/tokenizer.model",
    "metal/model.bin",
    "onnx/model_q4.onnx",
    "fp8/model.safetensors",
    "fp8/config.json",
]


def write(folder, files):
    """`files` has a text or a JSON value for each path, or is a list of paths."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "x")).items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(folder)


def others_in(folder):
    """Each file's bytes, but for the weights and the config."""
    files = {str(p.relative_to(folder)): p for p in Path(folder).rglob("*") if p.is_file()}
    return {
        name: path.read_bytes()
        for name, path in files.items()
        if name != "config.json" and not name.startswith(("model-", "model.safetensors"))
    }


def update(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
