"""A resume after a change to a file that is passed to the user's model or loss, whose constructors read it again.

It is no resume across a change, since such a file often only gives first weights, which the checkpoint replaces.
"""

import logging
from collections.abc import Sequence

from runner.errors import list_first_few
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.other_inputs import differing_inputs, is_first_weights
from runner.rundir.version import Version

log = logging.getLogger(__name__)


def changed_model_files(recorded: Fingerprints, version: Version) -> list[str]:
    then = {key: item for key, item in recorded.inputs.items() if not is_first_weights(key)}
    return differing_inputs(then, version.inputs) if then else []


def warn_if_resumed_with_other_files(run: object, found: Sequence[str]) -> None:
    if found:
        log.warning(
            "%s was resumed after a change to %s. Unless your code takes only first weights from there, the scores "
            "are not those of an unbroken run. Add run.resume=restart to train again.",
            *(run, list_first_few(found)),
        )
