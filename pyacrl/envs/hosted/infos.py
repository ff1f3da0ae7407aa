"""Gymnasium's batched infos, as the one dict per env that other libraries read."""

from typing import Any

Info = dict[str, Any]


def split_info(info: Info, num_envs: int) -> list[Info]:
    infos: list[Info] = [{} for _ in range(num_envs)]
    for key, column in info.items():
        if (mask := info.get(f"_{key}")) is None:
            continue
        if isinstance(column, dict):
            column = split_info(column, num_envs)
        for env in mask.nonzero()[0].tolist():
            infos[env][key] = column[env]
    return infos
