"""mmrl's half of versus_trl.py: the `mmrl` command, in which each answer of a group ends at a given length.

python benchmarks/mmrl_side.py LENGTHS_AS_JSON train reference ...
"""

import json
import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

from workloads import with_lengths

from mmrl import cli
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Action


def main() -> None:
    lengths, sample = json.loads(sys.argv[1]), LocalSampler.sample

    def limited(sampler: LocalSampler, requests: Sequence[Request], *rest: Any, **named: Any) -> list[Action]:
        return sample(sampler, with_lengths(requests, lengths), *rest, **named)

    with patch.object(LocalSampler, "sample", limited):
        cli.main(sys.argv[2:])


if __name__ == "__main__":
    main()
