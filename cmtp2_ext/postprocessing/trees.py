"""The binary search trees of knots that change a sample of a model's curves the least.

A knot causes two errors: interpolation between it and its neighbours, and the clamping of every
row in its subtree. So a dip in the curves makes a bad root, and a point mass a good one.
"""

from typing import NamedTuple

import numpy as np

EXTRA_DEPTH = 2  # beyond a balanced tree of the whole grid, to let the root move
ERROR_RTOL = 0.01  # A deeper tree must reduce the error by this fraction.
TIE_BREAK = 1e-9  # an error, relative to the predictions' variance, that favours even knots
NAN_ERROR = 1e6  # of a row that a knot would turn into NaN


class Tree(NamedTuple):
    grid_indices: np.ndarray  # [K], ascending: the knots
    depths: tuple[int, ...]  # [K]: 0 at the root
    error: float  # an estimate of the mean squared change in the curves


def select_trees(
    curves: np.ndarray,
    own_indices: np.ndarray,
    isotonic: np.ndarray,
    shape: np.ndarray,
    weights: np.ndarray,
) -> list[Tree]:
    """Return a tree with at most 1, 2, 3, ... levels, until more would gain little.

    Args:
        curves: ``[n, M]``, the predictions along the grid.
        own_indices: ``[n]``, the grid index of each curve's own row, or -1 if it has none.
        isotonic: ``[n, M]``, the non-decreasing fits to ``curves``.
        shape: ``[M]``, strictly increasing: the coordinate in which interpolation is linear.
        weights: ``[M]``, the fraction of the rows at each grid index.
    """
    size = len(shape)
    costs = [_compute_cell_costs(isotonic, shape, weights)]
    for _ in range(min(size.bit_length() + EXTRA_DEPTH, size) - 1):
        costs.append(_add_level(costs[-1]))
    builder = _TreeBuilder(curves, own_indices, costs)
    trees = [builder.build(depth) for depth in range(1, len(costs) + 1)]
    errors = np.array([tree.error for tree in trees])
    return trees[: np.argmax(errors <= errors.min() + ERROR_RTOL * abs(errors.min())) + 1]


def fit_isotonic(curves: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted least-squares non-decreasing fit to each of ``curves``, ``[n, M]``.

    This pools adjacent violators, in all curves at once.
    """
    values, weights = curves.ravel(), np.tile(weights, len(curves))
    starts = np.arange(curves.size)
    while True:
        is_start = np.r_[True, values[1:] > values[:-1]] | (starts % curves.shape[1] == 0)
        if is_start.all():
            return values.repeat(np.diff(starts, append=curves.size)).reshape(curves.shape)
        indices = np.flatnonzero(is_start)
        sums, weights = (np.add.reduceat(x, indices) for x in (values * weights, weights))
        values, starts = sums / weights, starts[indices]


class _TreeBuilder:
    """Chooses each subtree's root by its clamping error, plus the best interpolation below it.

    Node ``i + 1`` is grid index ``i``. Nodes 0 and ``M + 1`` are the ends, which hold no knot.
    """

    def __init__(
        self, curves: np.ndarray, own_indices: np.ndarray, costs: list[np.ndarray]
    ) -> None:
        self.costs, self.curve_count = costs, len(curves)
        own_values = curves[np.arange(len(curves)), own_indices]
        is_valid = (own_indices >= 0) & ~np.isnan(own_values)
        self.curves, self.own_values = curves[is_valid], own_values[is_valid]
        self.own_nodes = own_indices[is_valid] + 1

    def build(self, max_depth: int) -> Tree:
        count = len(self.curves)
        bounds = np.tile([[-np.inf], [np.inf]], count)  # of each row's value, from its ancestors
        stack = [(0, self.curves.shape[1] + 1, 0, np.arange(count))]
        depth_by_node, error = {}, 0.0
        while stack:
            left, right, depth, rows = stack.pop()
            if depth == max_depth or right - left == 1:
                error += self.costs[0][left, right]
                continue
            nodes, own_nodes = np.arange(left + 1, right), self.own_nodes[rows, None]
            lower, upper = bounds[:, rows, None]
            values = self.curves[rows, left : right - 1].clip(lower, upper)
            lower = np.where(own_nodes >= nodes, values, lower)
            upper = np.where(own_nodes <= nodes, values, upper)
            costs = self.costs[max_depth - depth - 1]
            errors = self._compute_clamping_errors(rows, lower, upper)
            index = (errors + costs[left, nodes] + costs[nodes, right]).argmin()
            bounds[:, rows] = lower[:, index], upper[:, index]
            depth_by_node[node := int(nodes[index])] = depth
            stack.append((left, node, depth + 1, rows[own_nodes[:, 0] < node]))
            stack.append((node, right, depth + 1, rows[own_nodes[:, 0] > node]))
        error += self._compute_clamping_errors(np.arange(count), *bounds[:, :, None])[0]
        knot_nodes, depths = zip(*sorted(depth_by_node.items()), strict=True)
        return Tree(np.array(knot_nodes) - 1, depths, float(error))

    def _compute_clamping_errors(
        self, rows: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        own_values = self.own_values[rows, None]
        squares = np.square(own_values.clip(lower, upper) - own_values)
        return np.where(np.isnan(squares), NAN_ERROR, squares).sum(0) / self.curve_count


def _compute_cell_costs(curves: np.ndarray, shape: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the squared error of interpolation between each two nodes, ``[M + 2, M + 2]``.

    Between an end and a knot, the result is constant.
    """
    size, curves = len(shape), curves - curves[:, :1]
    gram = curves.T @ curves / len(curves)
    distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    distances += TIE_BREAK * abs(np.arange(size)[:, None] - np.arange(size)) / size
    costs = np.full((size + 2, size + 2), np.inf)
    costs[0, 1:-1] = np.tril(distances) @ weights
    costs[1:-1, -1] = np.triu(distances) @ weights
    for a in range(size - 1):
        rises = shape[a + 1 :] - shape[a]
        w = np.minimum(rises / rises[:, None], 1)  # [b, m]: the weight of knot b at grid index m
        to_a, to_b = distances[a, a + 1 :], distances[a + 1 :, a + 1 :]
        # Stewart's theorem gives the distance from column m to (1 - w) * column a + w * column b.
        errors = (1 - w) * (to_a - w * to_a[:, None]) + w * to_b
        costs[a + 1, a + 2 : -1] = np.tril(errors) @ weights[a + 1 :]
    return costs


def _add_level(costs: np.ndarray) -> np.ndarray:
    """Return the least cost between each two nodes with one more level of knots between them."""
    result = costs.copy()
    for node in range(1, len(costs) - 1):
        block = result[:node, node + 1 :]
        np.minimum(block, costs[:node, node, None] + costs[node, node + 1 :], out=block)
    return result
