"""The tables and enumerations of the TOSA 1.0 and 1.1 flatbuffer."""

from typing import Any

from flatbuffers import number_types

from narrowcast.numeric.formats import BY_NAME

IDENTIFIER = b"TOSA"
WORD, ALIGNMENT = 4, 8  # the bytes of a reference or a length, and what data is padded to
MAX_GRAPH_BYTES = 32 << 20  # our limit, without tensor data; 10,000 operators take about 3 MiB

# The fields that the file has, by name. An absent field stays absent, so nothing is invented.
type Table = dict[str, Any]

# A field's kind is a key of SCALARS, the name of a table, either in brackets for a vector,
# "string", "union", or "data", which is aligned bytes.
SCALARS = {
    "bool": number_types.BoolFlags,
    "ubyte": number_types.Uint8Flags,
    "int": number_types.Int32Flags,
    "uint": number_types.Uint32Flags,
    "ulong": number_types.Uint64Flags,
}

_STRUCTURE = {
    "Graph": "version:Version regions:[Region] software:Software compatibility:Compatibility",
    "Version": "major:int minor:int patch:int draft:bool",
    "Software": "major:int minor:int micro:int modifier:string",
    "Compatibility": "min_reader_version:Software features:ulong",
    "Region": "name:string blocks:[Block]",
    "Block": "name:string operators:[Operator] tensors:[Tensor] inputs:[string] outputs:[string] "
    "shapes:[Shape]",
    "Operator": "op:uint attribute_type:ubyte attribute:union inputs:[string] outputs:[string] "
    "location:Location",
    "Location": "text:string",
    "Shape": "name:string rank:uint data:data",
    "Tensor": "name:string shape:[int] type:uint data:data variable:bool is_unranked:bool "
    "variable_name:string offset:ulong size:ulong scale_type:uint scale_data:data "
    "block_shape:uint scale_offset:ulong scale_size:ulong",
}

# A position is both the operator's code and the union tag of its attribute table.
OPERATORS = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D
    TRANSPOSE_CONV2D CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE
    VARIABLE_READ CONST_SHAPE MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM
    CONCAT_SHAPE ADD_SHAPE SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE
    LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE
    CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED
    ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN
""".split()  # noqa: SIM905
OPERATOR_CODES = {name: code for code, name in enumerate(OPERATORS)}

# The attribute tables that have fields.
_ATTRIBUTES = {
    "ARGMAX ARGMIN REDUCE_MAX REDUCE_MIN": "axis:int nan_mode:uint",
    "REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM CONCAT REVERSE DIM": "axis:int",
    "AVG_POOL2D": "kernel:[int] stride:[int] pad:[int] acc_type:uint",
    "AVG_POOL2D_ADAPTIVE": "acc_type:uint",
    "MAX_POOL2D": "kernel:[int] stride:[int] pad:[int] nan_mode:uint",
    "MAX_POOL2D_ADAPTIVE MAXIMUM MINIMUM": "nan_mode:uint",
    "CONV2D CONV3D DEPTHWISE_CONV2D": "pad:[int] stride:[int] dilation:[int] local_bound:bool "
    "acc_type:uint",
    "TRANSPOSE_CONV2D": "out_pad:[int] stride:[int] local_bound:bool acc_type:uint",
    "FFT2D": "inverse:bool local_bound:bool",
    "RFFT2D": "local_bound:bool",
    "CLAMP": "min_val:data max_val:data nan_mode:uint",
    "ARITHMETIC_RIGHT_SHIFT": "round:bool",
    "TRANSPOSE": "perms:[int]",
    "RESIZE": "mode:uint",
    "CAST": "input_unsigned:bool",
    "RESCALE": "scale32:bool rounding_mode:uint per_channel:bool input_unsigned:bool "
    "output_unsigned:bool",
    "CUSTOM": "operator_name:string domain_name:string implementation_attrs:data",
    "COND_IF": "then_graph:string else_graph:string",
    "WHILE_LOOP": "cond_graph:string body_graph:string",
    "ASSERT_EQUAL_SHAPE": "allow_broadcast:bool",
    "MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED CONV2D_BLOCK_SCALED "
    "RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED": "block_size:uint",
}

# Each table's fields in slot order, as name and kind. An attribute table goes by its operator.
TABLES: dict[str, dict[str, str]] = {name: {} for name in OPERATORS} | {
    name: dict(field.split(":") for field in fields.split())
    for names, fields in (_STRUCTURE | _ATTRIBUTES).items()
    for name in names.split()
}

# Past 2 GB, a tensor's data follows the flatbuffer, and these fields locate it.
BY_OFFSET = {"data": ("offset", "size"), "scale_data": ("scale_offset", "scale_size")}

TYPE_NAMES = """
    unknown bool int4 int8 int16 int32 int48 float32 float16 bfloat16 shape float8_e4m3fn
    float8_e5m2 float6_e2m3 float6_e3m2 float4_e2m1 float8_e8m0 int64 mxint8
""".split()  # noqa: SIM905
FORMATS = {code: BY_NAME[name] for code, name in enumerate(TYPE_NAMES) if name in BY_NAME}
TYPE_CODES = {format: code for code, format in FORMATS.items()}
