from pyacrl.records.stopping import *  # noqa: F403
