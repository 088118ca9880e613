"""Triton's interpreter builds the same few types anew for every op, which is half of its time."""

import triton.language as tl
from triton.runtime import interpreter


def remember_types(patch):
    patch.setattr(interpreter, "_get_np_dtype", _np_dtype)
    patch.setattr(tl.block_type, "__init__", _init_block_type)
    patch.setattr(tl.tensor, "__init__", _init_tensor)


def _remembered(function, key):
    """Triton's types do not all hash, but their names tell them apart."""
    results = {}

    def lookup(*args):
        if (found := results.get(name := key(*args))) is None:
            found = results[name] = function(*args)
        return found

    return lookup


def _fields_set_by(cls):
    init = cls.__init__

    def fields(*args):
        init(made := object.__new__(cls), *args)
        return vars(made)

    return fields


_np_dtype = _remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
_block_fields = _remembered(
    _fields_set_by(tl.block_type), lambda element, shape: (element.name, *map(int, shape))
)
_tensor_fields = _remembered(_fields_set_by(tl.tensor), lambda _, dtype: dtype.name)


def _init_block_type(block, element_ty, shape):
    vars(block).update(_block_fields(element_ty, shape))


def _init_tensor(tensor, handle, type):
    vars(tensor).update(_tensor_fields(None, type), handle=handle)
