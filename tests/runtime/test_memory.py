import numpy as np

from opruntime.kernels import memory


def test_a_block_is_reused_only_once_its_last_view_is_gone():
    array = memory.empty((300, 301), np.float32)
    address, view = array.ctypes.data, memoryview(array.T[5:].view(np.int32)[::2].T.reshape(300, -1))
    del array
    assert memory.empty((300, 301), np.float32).ctypes.data != address
    del view
    assert memory.empty((301, 300), np.float32).ctypes.data == address
