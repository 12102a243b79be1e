"""The revisions of Lockstep's own code that enter the fingerprint, in place of the release's version.

Raise one when a change can give any request other ids or logprobs. `tests/golden/` stores no new hash for an old
answer until "cpu" or "router" has risen.
"""

REVISIONS = {
    "cpu": 1,  # the C++ kernels, and all of the shard that feeds them
    "cuda": 1,  # the Triton kernels, likewise
    "router": 1,  # what a request becomes: prompt ids, sampling record, grammar masks and where it ends
}
