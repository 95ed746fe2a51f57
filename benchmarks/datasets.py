"""Real data for the benchmarks, from Python's standard library and from Debian's packages."""

import gzip
from pathlib import Path

import numpy as np

from jaxdist.cli.text import standard_library, windows

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
FORTUNES = Path("/usr/share/games/fortunes")


def _split(text: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    rows = windows(text, context)
    held_out = np.arange(len(rows)) % (len(rows) // 1024) == 0
    return rows[~held_out], rows[held_out][:1024]


def source_code(context: int = 64) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows of Python source."""
    return _split(standard_library(), context)


def prose(context: int = 64) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows of English, from Debian's `fortunes`."""
    paths = [path for path in sorted(FORTUNES.iterdir()) if path.is_file() and not path.suffix]
    return _split(np.frombuffer(b"".join(map(Path.read_bytes, paths)), np.uint8), context)


def fashion_mnist() -> tuple[dict[str, np.ndarray], ...]:
    """Zalando's training and test images, from Debian's `dataset-fashion-mnist`."""

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((FASHION_MNIST / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return tuple(
        {
            "x": read(f"{part}-images-idx3", 16).reshape(-1, 28, 28) / np.float32(255),
            "y": read(f"{part}-labels-idx1", 8).astype(np.int32),
        }
        for part in ("train", "t10k")
    )
