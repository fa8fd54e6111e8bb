"""Dealing rows into folds, so that no network is tested on a row that it has as good as seen."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_NEAR = 0.07  # As a share of the rows' spread.
_NEIGHBOURS, _DIRECTIONS = 8, 8
_MOST_SEARCHED = 100_000  # Beyond this, the networks see a row too seldom to memorise it.


def deal(groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold. A group stays together, unless it is the only one."""
    places = np.unique(groups, return_inverse=True)[1]
    places = places if places.any() else np.arange(len(groups))
    return rng.permutation(places.max() + 1)[places] % count


def near_copies(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A group for each row, shared with its copies and near copies.

    Replicates, with equal inputs and other targets, stay apart: new rows will repeat their
    settings too, so to hold a setting out would count its effect as noise.
    """
    alone = np.arange(len(x))
    if len(x) > _MOST_SEARCHED:
        return alone
    directions = np.linalg.qr(rng.normal(size=(x.shape[1], _DIRECTIONS)))[0]
    sketch = np.einsum("ij,jk->ik", x, directions)  # Unlike BLAS, it keeps equal rows equal.
    points = np.c_[sketch, y]
    groups = _tight_clusters(points, _NEAR * np.linalg.norm(points.std(0)))
    _, first, setting = np.unique(sketch[:, 0], return_index=True, return_inverse=True)
    replicated = np.bincount(setting, (y != y[first[setting]]).any(1)) > 0
    return np.where(replicated[setting], len(x) + alone, groups)


def _tight_clusters(points: np.ndarray, radius: float) -> np.ndarray:
    """Rows linked by short steps, unless the links form a long chain, as in any dense table."""
    points, inverse = np.unique(points, axis=0, return_inverse=True)
    size = len(points)
    distances, others = KDTree(points).query(points, _NEIGHBOURS, distance_upper_bound=radius)
    linked = np.isfinite(distances)
    links = coo_array((linked[linked], (linked.nonzero()[0], others[linked])), (size, size))
    cluster = connected_components(links, directed=False)[1]
    leader = np.unique(cluster, return_index=True)[1][cluster]
    strays = np.linalg.norm(points - points[leader], axis=1) > 3 * radius
    return np.where(np.bincount(cluster, strays)[cluster] > 0, np.arange(size), leader)[inverse]
