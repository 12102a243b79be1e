"""int16 arithmetic on weights and activations of very uneven sizes, against transformers in float32."""

import pytest
import torch

from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import our_logits, random_ids, their_logits

IDS = random_ids(48)
FEW, HALF = [7, 8, 100, 300], slice(0, None, 2)
AFTER_NORMS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "gate", "w1", "w3", "lm_head")


def named(tensors, *modules):
    return [tensor for name, tensor in tensors.items() if name.split(".")[-2] in modules]


def after_norms(channels, factor):
    def edit(tensors):
        for gains in named(tensors, "input_layernorm", "post_attention_layernorm", "norm"):
            gains[channels] *= factor
        for matrix in named(tensors, *AFTER_NORMS):
            matrix[:, channels] /= factor

    return edit


def inside_mlps(tensors):
    """Each expert has its own such channels."""
    for up, down in zip(named(tensors, "up_proj", "w3"), named(tensors, "down_proj", "w2"), strict=True):
        channels = torch.randperm(len(up))[:3]
        up[channels] *= 30_000
        down[:, channels] /= 30_000


def cancelling(tensors):
    """Two equal activations meet opposite weights of an ordinary size, which no equalizer can foresee."""
    for up, gate, down in zip(*(named(tensors, f"{role}_proj") for role in ("up", "gate", "down")), strict=True):
        up[3] *= 3000
        down[:, 3] = (down[:, 3] * 1024).round() / 1024
        up[9], gate[9], down[:, 9] = up[3], gate[3], -down[:, 3]


def shrunk(share, factor, by=(0, 1)):
    def edit(tensors):
        for matrix in named(tensors, *AFTER_NORMS, "o_proj", "down_proj"):
            shape = [size if dim in by else 1 for dim, size in enumerate(matrix.shape)]
            matrix *= torch.where(torch.rand(shape) < share, factor, (1 - share) ** -0.5)

    return edit


def hidden_from_a_sample(tensors):
    """Some channels have tiny weights in all rows but one."""
    for matrix in named(tensors, "o_proj", "down_proj"):
        matrix[:50, :40] *= 1e-6
        matrix[51:, :40] *= 1e-6


CASES = {
    "30,000x in a few channels": ("llama", after_norms(FEW, 30_000)),
    "30,000x in half of the channels": ("llama", after_norms(HALF, 30_000)),
    "1/30,000 in a few channels": ("llama", after_norms(FEW, 1 / 30_000)),
    "30,000x inside the MLP": ("llama", inside_mlps),
    "30,000x inside each expert": ("mixtral", inside_mlps),
    "outliers that cancel": ("llama", cancelling),
    "half of the weights shrunk": ("llama", shrunk(0.5, 1e-4)),
    "nearly all weights shrunk": ("llama", shrunk(0.97, 1e-4)),
    "half of the columns shrunk": ("llama", shrunk(0.5, 1e-4, by=[1])),
    "half of the rows shrunk": ("llama", shrunk(0.5, 1e-4, by=[0])),
    "most weights pruned": ("llama", shrunk(0.9, 0.0)),
    "most columns pruned": ("llama", shrunk(0.7, 0.0, by=[1])),
    "large weights in one row": ("llama", hidden_from_a_sample),
}


@pytest.mark.parametrize(("family", "edit"), CASES.values(), ids=CASES)
def test_every_logprob_is_close_on_any_number_of_shards(tmp_path, family, edit):
    folder = write_checkpoint(tmp_path, family, vocab_size=300, hidden_size=320)
    tensors = read_tensors(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit(tensors)
    write_tensors(folder, tensors)
    logits = our_logits(folder, IDS, arithmetic="integer")
    error = float((logits.log_softmax(-1) - their_logits(folder, IDS).log_softmax(-1)).abs().max())
    assert error < 0.02
    assert torch.equal(our_logits(folder, IDS, 3, arithmetic="integer"), logits)
