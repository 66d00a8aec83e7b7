"""What a table's coefficients can multiply. The CLI imports this without the file readers."""

from typing import Literal, get_args

CoefficientForm = Literal["probabilities", "correlators", "collins-gisin"]
COEFFICIENT_FORMS: tuple[CoefficientForm, ...] = get_args(CoefficientForm)
