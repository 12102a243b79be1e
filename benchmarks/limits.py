"""This machine's two physical limits, and what they allow a model."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    def seconds(self, bytes_read: float = 0, flops: float = 0) -> float:
        """The least that one step can take: reading and arithmetic overlap."""
        return max(bytes_read / self.bytes_per_s, flops / self.flops_per_s)

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:.0f} GB/s, {self.flops_per_s / 1e9:.0f} GFLOP/s in float32"


def measure_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program]).split()))


if __name__ == "__main__":
    print(measure_limits())
