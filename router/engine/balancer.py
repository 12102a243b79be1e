"""Chooses a replica for each request: where its prefix went before, unless that one is clearly the busier."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from lockstep.router.scheduling.pictures import NO_PICTURES, Pictures

_SPAN = 32  # tokens between the prefixes that are remembered
_SLACK = 8  # requests; about as many as share a step for nothing


class Balancer:
    """Remembers where it sent prefixes instead of asking the caches, so requests that arrive together meet too.

    It keeps hashes: a collision, or a prefix that has been evicted since, costs time and never changes an answer.
    """

    def __init__(self, max_load: int) -> None:
        self._max_load = max_load
        self._prefixes: dict[int, OrderedDict[int, None]] = {}  # by replica; the least recently used first
        self._capacities: dict[int, int] = {}
        self._turns: list[int] = []  # who has waited longest for a new prefix first

    def reset(self, replica: int, cache_tokens: int) -> None:
        """The replica has started, with an empty cache."""
        self._prefixes[replica] = OrderedDict()
        self._capacities[replica] = cache_tokens // _SPAN
        self._turns = [replica, *(other for other in self._turns if other != replica)]

    def choose(
        self, prompt: Sequence[int], loads: Mapping[int, int], root: str = "", pictures: Pictures = NO_PICTURES
    ) -> int:
        """`loads` has the number of requests on each live replica. Prompts with different roots share no prefix."""
        least = min(loads.values())
        hashes = _prefix_hashes(prompt, root, pictures)
        bearable = min(least + least // 2 + _SLACK, max(least, self._max_load - 1))
        matches = {replica: self._match(replica, hashes) for replica, load in loads.items() if load <= bearable}

        # A template's few tokens, which every prompt begins with, are no reason to prefer a replica.
        longest = max(matches.values())
        candidates = [replica for replica, match in matches.items() if longest - match <= len(hashes) // 8]
        if len(candidates) == 1 and longest:
            choice = candidates[0]
        else:
            # Take turns among those that are about as idle. A prefix brings its later requests with it, so an even
            # share of prefixes matters more than the load of a moment.
            least = min(loads[replica] for replica in candidates)
            idle = {replica for replica in candidates if loads[replica] <= least + min(least, 2)}
            choice = next(replica for replica in self._turns if replica in idle)
            self._turns.remove(choice)
            self._turns.append(choice)
        self._remember(choice, hashes)
        return choice

    def _match(self, replica: int, hashes: list[int]) -> int:
        known = self._prefixes[replica]
        return next((index for index, prefix in enumerate(hashes) if prefix not in known), len(hashes))

    def _remember(self, replica: int, hashes: list[int]) -> None:
        known = self._prefixes[replica]
        for prefix in reversed(hashes):
            known[prefix] = None
            known.move_to_end(prefix)
        while len(known) > self._capacities[replica]:
            known.popitem(last=False)


def _prefix_hashes(prompt: Sequence[int], root: str, pictures: Pictures) -> list[int]:
    tokens = array("i", prompt)
    hashes, last = [], hash(root)
    for stop in range(_SPAN, len(tokens) + 1, _SPAN):
        last = hash((last, tokens[stop - _SPAN : stop].tobytes(), pictures.mark(stop - _SPAN, stop)))
        hashes.append(last)
    return hashes
