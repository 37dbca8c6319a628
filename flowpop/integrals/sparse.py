"""A fixed sparse matrix whose product with a tensor has a quick gradient, on any device."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowpop.cosmology import Array
from flowpop.integrals.integrand import Indices


class SparseMatrix:
    """A matrix that multiplies tensors of shape (columns, batch): `matrix @ tensor`.

    The gradient of that product is a product with the transpose. torch would sort the entries for
    it on every call, so the transpose is stored as well.

    Args:
        values: The entries, (entries,). Those at the same place are added up.
        rows: The row of each, (entries,).
        columns: The column of each, (entries,).
        shape: The numbers of rows and of columns.
        like: A tensor with the precision and the device that are wanted.
    """

    def __init__(
        self, values: Array, rows: Indices, columns: Indices, shape: tuple[int, int], like: Tensor
    ) -> None:
        matrix = sparse.csr_array((values, (rows, columns)), shape=shape)
        matrix.eliminate_zeros()
        self._rows, self._columns = _Rows(matrix, like), _Rows(matrix.T.tocsr(), like)

    def __matmul__(self, tensor: Tensor) -> Tensor:
        return _Product.apply(tensor, self._rows, self._columns)


class _Rows:
    """A matrix as the entries of each row, which is the form that `embedding_bag` sums."""

    def __init__(self, matrix: sparse.csr_array, like: Tensor) -> None:
        self._places, self._starts = (
            torch.from_numpy(x.astype(np.int32)).to(like.device)
            for x in (matrix.indices, matrix.indptr[:-1])
        )
        self._values = torch.from_numpy(matrix.data).to(like)

    def times(self, tensor: Tensor) -> Tensor:
        table = tensor.detach().contiguous()
        return embedding_bag(
            self._places, table, self._starts, mode="sum", per_sample_weights=self._values
        )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, matrix: _Rows, transpose: _Rows) -> Tensor:
        context.pair = transpose, matrix
        return matrix.times(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(gradients[0], *context.pair), None, None
