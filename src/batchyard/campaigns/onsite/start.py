"""The three programs that run on the cluster. Each imports only its own part, as jobs start often."""

import sys
from pathlib import Path

from batchyard.model.errors import BatchyardError


def main() -> None:
    code, program, *words = sys.argv
    if program == "job":
        from batchyard.campaigns.onsite import job

        job.main(*words)
    elif program == "steward":
        from batchyard.campaigns.onsite.desk import PYTHON
        from batchyard.campaigns.onsite.folder import Folder
        from batchyard.campaigns.onsite.steward import Steward

        try:
            Steward(Folder(Path(words[0])), [*PYTHON, code]).run()
        except (OSError, BatchyardError) as error:  # its jobs go on, for the next one
            sys.exit(str(error))
    else:
        from batchyard.campaigns.onsite.desk import serve

        serve(Path(code))
