"""The functions that a run serves: its Keras model, preceded by checks of every input row.

Nothing here may be compiled with XLA, which TF Serving turns off and which drops assertions.
"""

import keyword
import math
from collections.abc import Iterable, Mapping

from tfnetlocal.core.served import Servable, ServedInput
from tfnetlocal.core.tensorflow_backend import tf
from tfnetlocal.core.types import Tensor
from tfnetlocal.serving.export_format import EXPORTED_KEYS, ROW_ERROR_OUTPUT


class Endpoint:
    """A result's signatures, and the `record` that is exported with them."""

    def __init__(self, result: Servable) -> None:
        served_model = result.served()
        run_record, _ = result.serialize_run()
        self.model = served_model.model
        self.record = {key: run_record[key] for key in EXPORTED_KEYS if key in run_record}
        self.record.update(served_model.description)
        self._keras_names = _assign_argument_names(served_model.inputs)
        self._inputs = {
            name: served_model.inputs[keras_name] for name, keras_name in self._keras_names.items()
        }
        self.specs = {
            name: tf.TensorSpec((None, *served_input.shape), served_input.dtype, name)
            for name, served_input in self._inputs.items()
        }
        # The signatures share one graph of the model, and so its constants.
        self._call_model = tf.function(self._apply_model, [self.specs], autograph=False)

    def serve(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, Tensor]:
        """The model's outputs. An invalid row fails the call."""
        checks = []
        for name, is_valid in self._check_rows(inputs).items():
            first_invalid_row = tf.argmin(tf.concat([tf.cast(is_valid, tf.int32), [0]], 0)) + 1
            requirement = _format_requirement(name, self._inputs[name])
            message = f"{requirement}, but row " + tf.as_string(first_invalid_row) + " fails."
            checks.append(tf.Assert(tf.reduce_all(is_valid), [message]))
        with tf.control_dependencies(checks):
            checked_inputs = {name: tf.identity(rows) for name, rows in inputs.items()}
            return dict(self._call_model(checked_inputs))

    def serve_per_row(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, Tensor]:
        """The model's outputs and each row's error. A server may batch several clients' rows."""
        errors = tf.constant("")
        for name, is_valid in reversed(self._check_rows(inputs).items()):
            errors = tf.where(is_valid, errors, _format_requirement(name, self._inputs[name]))
        is_valid = errors == ""
        masked_inputs = {name: _mask_rows(rows, is_valid, 0) for name, rows in inputs.items()}
        outputs = self._call_model(masked_inputs)
        masked_outputs = {
            name: _mask_rows(rows, is_valid, math.nan) for name, rows in outputs.items()
        }
        return masked_outputs | {ROW_ERROR_OUTPUT: errors}

    def _apply_model(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, Tensor]:
        return dict(self.model({self._keras_names[name]: rows for name, rows in inputs.items()}))

    def _check_rows(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """For each input, whether each row is valid. A wrong shape fails the call."""
        validity = {}
        row_count = tf.shape(next(iter(inputs.values())))[0]
        for name, served_input in self._inputs.items():
            # A session does not check its feeds against the shapes that the signature declares.
            shape = tf.raw_ops.Shape(input=inputs[name])
            expected_shape = tf.stack([row_count, *served_input.shape])
            sizes = ", ".join(["rows", *map(str, served_input.shape)])
            is_shape_valid = tf.reduce_all(shape == expected_shape)
            shape_check = tf.Assert(is_shape_valid, [f"{name} must have shape ({sizes})."])
            with tf.control_dependencies([shape_check]):
                validity[name] = served_input.check_rows(tf.identity(inputs[name]))
        return validity


def _format_requirement(name: str, served_input: ServedInput) -> str:
    return f"{name} must {served_input.requirement}"


def _mask_rows(rows: tf.Tensor, keep_mask: tf.Tensor, fill_value: float) -> tf.Tensor:
    mask = tf.reshape(keep_mask, [-1] + [1] * (rows.shape.rank - 1))
    return tf.where(mask, rows, tf.constant(fill_value, rows.dtype))


def _assign_argument_names(names: Iterable[str]) -> dict[str, str]:
    """Map a valid argument name to each of `names`, appending underscores where necessary.

    A signature's inputs are Python arguments, so none may be a keyword such as `lambda`, and no
    two may differ only in case.
    """
    names_by_argument: dict[str, str] = {}
    reserved_names = {"self"}
    for name in names:
        argument = name
        while keyword.iskeyword(argument) or argument.lower() in reserved_names:
            argument += "_"
        names_by_argument[argument] = name
        reserved_names.add(argument.lower())
    return names_by_argument
