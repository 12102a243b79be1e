"""The parts of a layer. A block's file has its spec, tensors, split over ranks, cache, scratch and forward pass."""
