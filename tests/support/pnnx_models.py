"""pnnx models that cover the format."""

import ml_dtypes
import numpy as np
from support.pairs import write_pnnx

WEIGHT = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
LINEAR = [
    "pnnx.Input in 0 1 0 #0=(?,4)f32",
    "nn.Linear fc 1 1 0 1 bias=False @weight=(3,4)f32 $input=0 #0=(?,4)f32 #1=(?,3)f32",
    "pnnx.Expression sum 2 1 1 1 2 expr=add(@0,mul(@1,0.5)) #1=(?,3)f32 #1=(?,3)f32 #2=(?,3)f32",
    "pnnx.Output out 1 0 2 #2=(?,3)f32",
]
DTYPES = {
    **{"f32": "f4", "f64": "f8", "f16": "f2", "bf16": ml_dtypes.bfloat16},
    **{"i32": "i4", "i64": "i8", "i16": "i2", "i8": "i1", "u8": "u1", "bool": "?"},
    **{"c64": "c8", "c128": "c16"},
}
ALL_TYPES = {code: (np.arange(3) * 1.1).astype(dtype) for code, dtype in DTYPES.items()}
ALL_TYPES["c32"] = np.arange(6).astype("f2")


def linear(folder, weight=WEIGHT):
    return write_pnnx(folder, LINEAR, {"fc.weight": weight})


def all_types(folder):
    weights = " ".join(f"@w.{code}=(3){code}" for code in ALL_TYPES)
    parameters = (
        "n=None b=True i=2 f=0.5 s=é ai=(1,2) af=(0.5,2.0) as=(x,y) c=1.0+2.0j ac=(1.0+2.0j)"
    )
    lines = [
        "pnnx.Input in 0 1 0",
        f"Custom größe 1 1 0 1 {parameters} {weights} @none=()null #1=(3)f64",
        "pnnx.Output out 1 0 1 #1=(3)f64",
    ]
    return write_pnnx(folder, lines, {f"größe.w.{code}": x for code, x in ALL_TYPES.items()})
