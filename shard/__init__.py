"""One tensor-parallel rank: it holds tensors and runs the steps that it is sent."""
