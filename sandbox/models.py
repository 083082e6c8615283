"""Download the pretrained model that an example fine-tunes, since the sandbox's pods reach no model hub."""

import shutil
from pathlib import Path
from urllib.request import urlopen

from sandbox.cache import cached

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def encoder() -> Path:
    """Return the folder with the model's files, downloading them on first use."""

    def download(folder: Path) -> None:
        for name in FILES:
            url = f"https://huggingface.co/{ENCODER}/resolve/main/{name}"
            with urlopen(url, timeout=300) as answer, (folder / name).open("wb") as file:
                shutil.copyfileobj(answer, file)

    return cached("encoder", (ENCODER, FILES), f"Downloading {ENCODER}", download)
