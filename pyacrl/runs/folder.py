from pyacrl.records.folder import *  # noqa: F403
