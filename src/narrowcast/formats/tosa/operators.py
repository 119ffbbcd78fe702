"""What the TOSA specification says about the float types of each operator."""

from narrowcast.ir.graph import Operation, Role, Use, Value
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_of

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
# In version 1.0, CAST goes between these and any of FLOATS, except between float16 and bfloat16.
CASTABLE = (*FLOATS, *map(format_of, ("int8", "int16", "int32")))
MATMULS = ("MATMUL", "MATMUL_T")  # they have no acc_type, and accumulate in their output's type

USES = {"d": Use.DATA, "s": Use.SETTING, "i": Use.INDEX}  # by a signature's letters

# Operators whose floats all have one type, which may be any of FLOATS. Others keep their types.
# Each has a role, and a letter of USES for each input; none for any number of data inputs.
SIGNATURES = {
    op: (role, inputs)
    for ops, role, inputs in (
        ("CONV2D CONV3D DEPTHWISE_CONV2D TRANSPOSE_CONV2D", Role.PRODUCT, "dddss"),
        ("MATMUL MATMUL_T", Role.PRODUCT, "ddss"),
        ("AVG_POOL2D", Role.MEAN, "dss"),
        ("AVG_POOL2D_ADAPTIVE", Role.MEAN, "dsssss"),
        ("MAX_POOL2D REDUCE_MAX", Role.MAXIMUM, "d"),
        ("MAX_POOL2D_ADAPTIVE", Role.MAXIMUM, "dsss"),
        ("MAXIMUM", Role.MAXIMUM, "dd"),
        ("MINIMUM", Role.MINIMUM, "dd"),
        ("REDUCE_MIN", Role.MINIMUM, "d"),
        ("REDUCE_SUM", Role.SUM, "d"),
        ("REDUCE_PRODUCT", Role.GROWTH, "d"),
        ("ARGMAX ARGMIN", Role.RANK, "d"),
        ("CLAMP", Role.CLIP, "d"),
        ("ERF SIGMOID TANH", Role.BOUNDED, "d"),
        ("SIN COS", Role.PERIODIC, "d"),
        ("ADD", Role.ADD, "dd"),
        ("SUB", Role.SUBTRACT, "dd"),
        ("MUL", Role.MULTIPLY, "dds"),
        ("POW", Role.POWER, "ds"),
        ("ABS", Role.SIGN, "d"),
        ("NEGATE", Role.SIGN, "dss"),
        ("CEIL FLOOR", Role.ROUND, "d"),
        ("EXP", Role.EXP, "d"),
        ("LOG", Role.LOG, "d"),
        ("RECIPROCAL RSQRT", Role.RECIPROCAL, "d"),
        ("EQUAL GREATER GREATER_EQUAL", Role.COMPARE, "dd"),
        ("SELECT", Role.MOVE, "sdd"),
        ("CONCAT", Role.MOVE, ""),
        ("PAD", Role.MOVE, "dsd"),
        ("IDENTITY REVERSE TRANSPOSE", Role.MOVE, "d"),
        ("RESHAPE TILE", Role.MOVE, "ds"),
        ("SLICE", Role.MOVE, "dss"),
        ("RESIZE", Role.MOVE, "dsss"),
        ("SCATTER", Role.MOVE, "did"),
        ("GATHER", Role.LOOKUP, "di"),
        ("ROW_GATHER", Role.LOOKUP, "dis"),
        ("CAST", Role.CAST, "d"),
        ("DIM", Role.SHAPE, "d"),
    )
    for op in ops.split()
}
OPERATIONS = {
    op: operation
    for ops, operation in (
        ("MATMUL MATMUL_T", Operation.MATMUL),
        ("CONV2D CONV3D DEPTHWISE_CONV2D", Operation.CONVOLUTION),
        ("TRANSPOSE_CONV2D", Operation.TRANSPOSED_CONVOLUTION),
        ("IDENTITY", Operation.IDENTITY),
        ("RESHAPE", Operation.VIEW),
        ("MAX_POOL2D MAX_POOL2D_ADAPTIVE", Operation.MAX_POOL),
        ("EQUAL GREATER_EQUAL", Operation.TIE_TEST),
    )
    for op in ops.split()
}


def accumulator(computed_in: Format, accumulate: Format | None) -> Format:
    """In version 1.0 only float16 may accumulate in its own type."""
    return FLOAT16 if computed_in is accumulate is FLOAT16 else FLOAT32


def can_be_retyped(op: str, operands: list[Value], results: list[Value]) -> bool:
    """Whether this use of an operator stays valid in each of FLOATS."""
    inputs, outputs = [v.format for v in operands], [v.format for v in results]
    if op not in SIGNATURES or not inputs or len(outputs) != 1:
        return False
    letters = SIGNATURES[op][1] or "d" * len(inputs)
    if len(letters) != len(inputs):
        return False
    if op == "CAST":
        return all(format in CASTABLE for format in inputs + outputs)
    data = {format for format, letter in zip(inputs, letters, strict=True) if letter == "d"}
    if op in MATMULS and data <= set(FLOATS):
        return set(inputs) == data and len(data) == 1 and outputs[0] in (FLOAT32, *data & {FLOAT16})
    floats = {format for format in inputs + outputs if format and format.is_float}
    return len(data) == 1 and floats <= data
