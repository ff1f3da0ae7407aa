from pyacrl.native._baseline import *  # noqa: F403
