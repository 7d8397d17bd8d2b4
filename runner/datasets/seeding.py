"""Running the user's data code so that it gives the same rows each time, and draws nothing from training."""

import contextlib
from collections.abc import Iterator

from runner.seeds import derive_seed
from runner.state.rng import fork_rng, seed_host


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's global generators, and restore them afterwards."""
    with fork_rng():
        seed_host(derive_seed("dataset", seed))
        yield
