"""Load and run SavedModels as TF Serving does: through TensorFlow's C++ loader, with XLA off.

This runs in a process of its own, which must not import TensorFlow. It reads a JSON list of jobs
on stdin, each {"directory", "feeds": {tensor: {"dtype", "values"}}, "fetches": {name: tensor}},
and prints for each either {"outputs": {name: values}} or {"error": text}.
"""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np

TENSORFLOW_DIRECTORY = Path(find_spec("tensorflow").origin).parent
DTYPES = {"float32": 1, "int32": 3}

ctypes.CDLL(TENSORFLOW_DIRECTORY / "libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(TENSORFLOW_DIRECTORY / "libtensorflow_cc.so.2", ctypes.RTLD_GLOBAL)


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call_function(name, return_type, *arguments):
    function = getattr(library, name)
    function.restype = return_type
    return function(*arguments)


def call_for_pointer(name, *arguments):
    return c_void_p(call_function(name, c_void_p, *arguments))


def call_with_status(name, *arguments):
    status = call_for_pointer("TF_NewStatus")
    result = call_for_pointer(name, *arguments, status)
    if call_function("TF_GetCode", c_int, status):
        raise RuntimeError(call_function("TF_Message", c_char_p, status).decode())
    return result


def create_tensor(dtype, values):
    array = np.array(values, dtype)
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor = call_for_pointer(
        "TF_AllocateTensor", DTYPES[dtype], shape, array.ndim, c_size_t(array.nbytes)
    )
    ctypes.memmove(call_for_pointer("TF_TensorData", tensor), array.ctypes.data, array.nbytes)
    return tensor


def convert_to_list(tensor):
    rank = call_function("TF_NumDims", c_int, tensor)
    shape = [call_function("TF_Dim", c_int64, tensor, axis) for axis in range(rank)]
    return np.ctypeslib.as_array(
        call_function("TF_TensorData", POINTER(c_float), tensor), shape
    ).tolist()


def run_session(directory, feeds, fetches):
    graph = call_for_pointer("TF_NewGraph")
    options = call_for_pointer("TF_NewSessionOptions")
    tag = c_char_p(b"serve")
    load_arguments = (options, None, directory.encode(), byref(tag), 1, graph, None)
    session = call_with_status("TF_LoadSessionFromSavedModel", *load_arguments)

    def find_endpoints(tensors):
        names_and_indices = (tensor.rsplit(":", 1) for tensor in tensors)
        endpoints = [
            Output(call_for_pointer("TF_GraphOperationByName", graph, name.encode()), int(index))
            for name, index in names_and_indices
        ]
        return (Output * len(endpoints))(*endpoints)

    values = (c_void_p * len(feeds))(*(create_tensor(**feed) for feed in feeds.values()))
    results = (c_void_p * len(fetches))()
    feed_arguments = (find_endpoints(feeds), values, len(feeds))
    fetch_arguments = (find_endpoints(fetches.values()), results, len(fetches))
    call_with_status(
        "TF_SessionRun", session, None, *feed_arguments, *fetch_arguments, None, 0, None
    )
    return {
        name: convert_to_list(c_void_p(tensor))
        for name, tensor in zip(fetches, results, strict=True)
    }


def run_job(job):
    try:
        return {"outputs": run_session(**job)}
    except RuntimeError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    call_function("_ZN10tensorflow21DisableXlaCompilationEv", None)
    print(json.dumps([run_job(job) for job in json.load(sys.stdin)]))
    assert "tensorflow" not in sys.modules
