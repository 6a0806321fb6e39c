"""The rows that pad an embedding or an output layer to the size that Megatron needs.

Megatron masks no padding, so those rows take part in the softmax. A row of zeros has a logit of 0,
which beats every real token in a model whose logits are all negative, such as GPT-2. The mean of
some real rows has the mean of their logits, and so never more than their average probability.
"""

from ckptflow.tensors.operations import concat, narrow
from ckptflow.tensors.recipes import MeanRows, Tensor, resized, rows

# The last tokens are the rarest, and so few that reading them again costs next to nothing.
# Stored outputs are verified by this rule, so another number needs another manifest revision.
AVERAGED_ROWS = 256


def padding_rows(matrix: Tensor, count: int) -> Tensor:
    """Return ``count`` copies of the mean of the matrix's last rows."""
    total = rows(matrix.shape)
    last_rows = narrow(matrix, 0, max(total - AVERAGED_ROWS, 0), total)
    return MeanRows(matrix.dtype, resized(matrix.shape, 0, count), last_rows)


def pad(tensor: Tensor, total_rows: int) -> Tensor:
    """Append padding rows until the tensor has ``total_rows``."""
    missing = total_rows - rows(tensor.shape)
    return concat([tensor, padding_rows(tensor, missing)]) if missing > 0 else tensor
