"""The revisions of Lockstep's own code, which enter the fingerprint in place of the release's version.

Raise a revision when a change can give any request other ids or logprobs. `tests/golden/` stores no new hash for an old
answer until "cpu" or "router" has risen.
"""

REVISIONS = {
    "cpu": 3,  # the C++ kernels, and all of the shard that feeds them
    "cuda": 3,  # the Triton kernels, likewise
    "router": 2,  # what a request becomes: prompt ids, sampling record, grammar masks and where it ends
}
