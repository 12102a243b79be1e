"""What the fingerprint follows."""

import dataclasses
from contextlib import closing

from lockstep.proto.identity import Identity
from tests.router.requests.rig import SETTINGS, Rig


def test_the_fingerprint_follows_the_bits_and_nothing_else(text):
    def fingerprint(text=text, weights="n", **settings):
        with closing(Rig(text, dataclasses.replace(SETTINGS, **settings), identity=Identity(weights=weights))) as rig:
            return rig.parts.catalog.fingerprint

    others = [
        fingerprint(weights="m"),
        fingerprint(watermark_delta=3.0),
        fingerprint(sampling_defaults={"top_k": 20}),
        fingerprint(dataclasses.replace(text, identity=Identity())),
    ]
    assert len({fingerprint(), *others}) == 5
    assert fingerprint(num_shards=2, num_replicas=3, instance_id="other", prefix_caching=False) == fingerprint()
