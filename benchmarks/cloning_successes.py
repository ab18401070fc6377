"""`lbm improve` with no value: each round trains on the whole of every success, and on no failure.

It is the baseline of practice, and takes that command's arguments.
"""

import sys

from lbm_jax.cli.main import main
from lbm_jax.data.datasets.provenance import SUCCESS_KEY
from lbm_jax.practice.rounds import Practice


def keep_successes(practice, experience, folder, seed):
    return [each.write_source(folder, {"keep_episodes": [SUCCESS_KEY]}) for each in experience], None


if __name__ == "__main__":
    Practice.select_frames = keep_successes
    sys.exit(main(["improve", *sys.argv[1:]]))
