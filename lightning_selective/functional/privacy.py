"""Codes that take the place of cluster ids, such as patients' record numbers, in a stored report or callback."""

from torch import Tensor

from lightning_selective.functional.rows import NO_CLUSTER


def cluster_codes(ids: Tensor) -> Tensor:
    """Number the clusters from 0. A row without a cluster stays without one. This waits for the device."""
    has_cluster = ids != NO_CLUSTER
    codes = ids[has_cluster].unique(return_inverse=True)[1]
    return ids.masked_scatter(has_cluster, codes)
