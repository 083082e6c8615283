"""Download the pretrained models that tests use, since the sandbox's pods reach no model hub."""

import shutil
from pathlib import Path
from urllib.request import urlopen

from sandbox.cache import cached

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def encoder() -> Path:
    """Return the folder with the model that an example fine-tunes."""
    return _files("encoder", ENCODER, FILES)


def chat() -> Path:
    """Return the folder with a small language model that vLLM can serve on a CPU."""
    return _files("chat", CHAT, (*FILES, "generation_config.json"))


def _files(name: str, model: str, files: tuple[str, ...]) -> Path:
    """Return a cached folder with the model's `files`, downloading them on first use."""

    def download(folder: Path) -> None:
        for file in files:
            url = f"https://huggingface.co/{model}/resolve/main/{file}"
            with urlopen(url, timeout=300) as answer, (folder / file).open("wb") as target:
                shutil.copyfileobj(answer, target)

    return cached(name, (model, files), f"Downloading {model}", download)
