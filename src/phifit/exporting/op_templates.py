"""The code template of each elementwise primitive in each target language, in terms of the operands a, b and c.

In C, the suffix `F` marks a function that has a float variant. The ONNX template has Python syntax: a capitalized
name is an ONNX operator, `in_float32(Operator, x)` applies one that runtimes implement only in float32, and any
other function is a primitive of this table.
"""

import math
import re
from functools import reduce
from typing import NamedTuple


class OpTemplate(NamedTuple):
    numpy: str
    c: str
    onnx: str


# Above 2.5, where 1 - erf suffers cancellation, Laplace's continued fraction has converged.
_CONTINUED_FRACTION = reduce(lambda tail, k: f"a + {k / 2} / ({tail})", range(16, 0, -1), "a")
_ERFC = f"Where(a > 2.5, Exp(-a * a) / {math.sqrt(math.pi)} / ({_CONTINUED_FRACTION}), 1 - erf(a))"
# The quotient compensates for the rounding error of 1 + a.
_LOG1P = "Where(1 + a == 1, a, Log(1 + a) * Where(a > 1, 1, a / (1 + a - 1)))"
_ARCSINH = "Sign(a) * Where(Abs(a) > 1e9, Log(2 * Abs(a)), log1p(Abs(a) + a * a / (1 + Sqrt(1 + a * a))))"
# A float32 estimate of the angle, corrected by the tangent of the residual angle to the point (b, a).
_ANGLE = f"(Where(a < 0, -1, 1) * Abs(Where(b < 0, {math.pi}, 0) - Where(a == 0, 0, in_float32(Atan, Abs(a / b)))))"
_CORRECTION = f"(a * cos({_ANGLE}) - b * Sin({_ANGLE})) / (b * cos({_ANGLE}) + a * Sin({_ANGLE}))"
_ARCTAN2 = f"{_ANGLE} + Where(Abs({_CORRECTION}) < 1, {_CORRECTION}, 0)"
# One Newton step makes the root of a perfect cube exact.
_ROOT = "Pow(Abs(a), 1 / 3)"
_NEWTON_STEP = f"((Abs(a) / ({_ROOT} * {_ROOT}) - {_ROOT}) / 3)"
_CBRT = f"Where(a < 0, -1, 1) * ({_ROOT} + Where(IsNaN({_NEWTON_STEP}), 0, {_NEWTON_STEP}))"


def _build_log_template(base: int) -> str:
    """Return the ONNX expression of a logarithm that is exact at integer powers of `base`."""
    logarithm = f"Log(a) / {math.log(base)}"
    nearest = f"Floor({logarithm} + 0.5)"
    return f"Where(Pow({base}, {nearest}) == a, {nearest}, {logarithm})"


OP_TEMPLATES = {
    "add": OpTemplate("a + b", "a + b", "a + b"),
    "subtract": OpTemplate("a - b", "a - b", "a - b"),
    "negative": OpTemplate("-a", "-a", "-a"),
    "multiply": OpTemplate("a * b", "a * b", "a * b"),
    "divide": OpTemplate("a / b", "a / b", "a / b"),
    "power": OpTemplate("np.power(a, b)", "powF(a, b)", "Pow(a, b)"),
    "maximum": OpTemplate("np.maximum(a, b)", "a > b || isnan(a) ? a : b", "Max(a, b)"),
    "fmax": OpTemplate("np.fmax(a, b)", "fmaxF(a, b)", "Where(Or(a > b, IsNaN(b)), a, b)"),
    "absolute": OpTemplate("np.abs(a)", "fabsF(a)", "Abs(a)"),
    "floor": OpTemplate("np.floor(a)", "floorF(a)", "Floor(a)"),
    "fmod": OpTemplate("np.fmod(a, b)", "fmodF(a, b)", "Mod(a, b)"),
    "greater": OpTemplate("(a > b).astype(a.dtype)", "a > b", "Where(a > b, 1, 0)"),
    "greater_equal": OpTemplate("(a >= b).astype(a.dtype)", "a >= b", "Where(a >= b, 1, 0)"),
    "equal": OpTemplate("(a == b).astype(a.dtype)", "a == b", "Where(a == b, 1, 0)"),
    "where": OpTemplate("np.where(a, b, c)", "a != 0 ? b : c", "Where(a == 0, c, b)"),
    "sqrt": OpTemplate("np.sqrt(a)", "sqrtF(a)", "Sqrt(a)"),
    "cbrt": OpTemplate("np.cbrt(a)", "cbrtF(a)", _CBRT),
    "exp": OpTemplate("np.exp(a)", "expF(a)", "Exp(a)"),
    "expm1": OpTemplate("np.expm1(a)", "expm1F(a)", "Tanh(a / 2) * (Exp(a) + 1)"),
    "log": OpTemplate("np.log(a)", "logF(a)", "Log(a)"),
    "log2": OpTemplate("np.log2(a)", "log2F(a)", _build_log_template(2)),
    "log10": OpTemplate("np.log10(a)", "log10F(a)", _build_log_template(10)),
    "log1p": OpTemplate("np.log1p(a)", "log1pF(a)", _LOG1P),
    "tanh": OpTemplate("np.tanh(a)", "tanhF(a)", "Tanh(a)"),
    "expit": OpTemplate("1 / (1 + np.exp(-a))", "1 / (1 + expF(-a))", "Reciprocal(1 + Exp(-a))"),
    "erf": OpTemplate("_map_elements(math.erf, a)", "erfF(a)", "in_float32(Erf, a)"),
    "erfc": OpTemplate("_map_elements(math.erfc, a)", "erfcF(a)", _ERFC),
    "sin": OpTemplate("np.sin(a)", "sinF(a)", "Sin(a)"),
    # ONNX Runtime before 1.29 lacks Cos in float64.
    "cos": OpTemplate("np.cos(a)", "cosF(a)", "1 - 2 * Sin(a / 2) * Sin(a / 2)"),
    "arcsin": OpTemplate("np.arcsin(a)", "asinF(a)", "arctan2(a, Sqrt((1 - a) * (1 + a)))"),
    "arccos": OpTemplate("np.arccos(a)", "acosF(a)", "arctan2(Sqrt((1 - a) * (1 + a)), a)"),
    "arcsinh": OpTemplate("np.arcsinh(a)", "asinhF(a)", _ARCSINH),
    "arctan2": OpTemplate("np.arctan2(a, b)", "atan2F(a, b)", _ARCTAN2),
    "multiply_no_nan": OpTemplate(
        "np.where((a == 0) | (b == 0), 0, a * b)", "a == 0 || b == 0 ? 0 : a * b", "Where(Or(a == 0, b == 0), 0, a * b)"
    ),
    "relu_backward": OpTemplate("np.where(b > c, a, 0)", "b > c ? a : 0", "Where(b > c, a, 0)"),
    "tanh_backward": OpTemplate(
        "np.where(a == 0, 0, a * (1 - b * b))", "a == 0 ? 0 : a * (1 - b * b)", "Where(a == 0, 0, a * (1 - b * b))"
    ),
}


def substitute_operands(template: str, operands: list[str]) -> str:
    """Return `template` with a, b and c replaced by the expressions in `operands`."""
    return re.sub(r"\b[abc]\b", lambda match: operands["abc".index(match[0])], template)
