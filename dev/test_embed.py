"""`embed` fills the array that it is given, whatever the shape of the ids."""

import numpy as np
import pytest

import kernels

TABLE = np.arange(15.0).reshape(5, 3)
IDS = np.array([[4, 0, -1], [2, 2, 5]])
ROWS = [[12, 13, 14], [0, 1, 2], [0, 0, 0], [6, 7, 8], [6, 7, 8], [0, 0, 0]]


@pytest.mark.parametrize("ids", [IDS, IDS.ravel(), IDS[None]], ids=["B L", "N", "1 B L"])
def test_out_has_a_row_for_each_id(ids):
    wider = np.full((6, 7), -1.0)
    out = wider[:, 2:5]
    assert kernels.embed(TABLE, ids, out) is out
    assert out.tolist() == ROWS
    assert (wider[:, :2] == -1).all() and (wider[:, 5:] == -1).all()


def test_without_out_the_result_has_the_shape_of_the_ids():
    assert kernels.embed(TABLE, IDS).tolist() == [ROWS[:3], ROWS[3:]]


@pytest.mark.parametrize("shape", [(3, 6), (12, 3), (2, 6, 3)])
def test_an_out_of_another_size_is_refused_as_on_a_gpu(shape):
    with pytest.raises(ValueError, match="expected shapes"):
        kernels.embed(TABLE, IDS.ravel(), np.zeros(shape))
