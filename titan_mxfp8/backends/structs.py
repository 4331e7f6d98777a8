"""The arguments of every kernel, under the names that they have in kernels/.

tests/backends/test_compile.py has the compiler check each name, type and offset.
"""

import ctypes
from typing import Annotated, Any, TypeVar, dataclass_transform, get_args

MOST_SHARDS = 8
T = TypeVar("T")
Pointer = Annotated[int | None, ctypes.c_void_p]
Int32 = Annotated[int, ctypes.c_int32]
Int64 = Annotated[int, ctypes.c_int64]
Float = Annotated[float, ctypes.c_float]


@dataclass_transform()
def struct(declaration: type[T]) -> type[T]:
    """A ctypes structure with the annotated fields. A kernel's is its list of parameters."""
    hints = declaration.__annotations__.items()
    fields = [(name, (get_args(hint) or [hint])[-1]) for name, hint in hints]
    return type(declaration.__name__, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@struct
class MX:
    values: Pointer
    scales: Pointer
    value_stride: Int64
    scale_stride: Int64


@struct
class Groups:
    ends: Pointer
    count: Int64
    size: Int64


@struct
class Part:
    matrix: MX
    expert_stride: Int64
    expert_scale_stride: Int64


@struct
class Shard:
    input: Pointer
    values_at: Int64
    scales_at: Int64
    matrices: Int32
    rows: Int32
    width: Int32
    skipped_rows: Int32
    tiles_down: Int32
    tiles_across: Int32
    first_block: Int32


@struct
class Shards:
    each: Annotated[tuple[Shard, ...], Shard * MOST_SHARDS]  # type: ignore[operator]


@struct
class Gating:
    scores: Pointer
    slot_of: Pointer
    bias: Pointer
    groups: Groups
    alpha: Float
    limit: Float
    up_offset: Float


@struct
class Gradients:
    pre: MX
    hidden: MX
    scores: Pointer
    rows: Int64
    biased: Pointer


@struct
class Operands:
    partners: Annotated[tuple[MX, MX], MX * 2]  # type: ignore[operator]
    panels: Annotated[tuple[MX, MX], MX * 2]  # type: ignore[operator]
    tokens: Pointer


@struct
class OutputBias:
    values: Pointer
    scores: Pointer
    groups: Groups


@struct
class Choices:
    scores: Pointer
    ids: Pointer
    top_k: Int32
    experts_per_rank: Int32


@struct
class TensorMap:
    opaque: Annotated[Any, ctypes.c_uint64 * 16]


@struct
class Outputs:
    maps: Annotated[tuple[TensorMap, TensorMap], TensorMap * 2]  # type: ignore[operator]


@struct
class Problem:
    groups: Groups
    m: Int64
    n: Int64
    k: Int64
    a: MX
    b: MX
    sources: Pointer
    top_k: Int64
    out: Pointer
    parts: Int64
    rows_per_group: Int64
    accumulate: Int64
    counters: Pointer
    a_rows: Int64


# The kernels


@struct
class activate:
    pre: Pointer
    gating: Gating
    out: MX
    hidden: Int32


@struct
class activate_backward:
    grad: Pointer
    pre: Pointer
    gating: Gating
    out: Gradients
    operands: Operands
    top_k: Int32
    hidden: Int32


@struct
class blocked_scales:
    input: Pointer
    stride: Int64
    shift: Int32
    groups: Groups
    rows: Int32
    columns: Int32
    out: Pointer
    row_tiles: Int32
    column_tiles: Int32


@struct
class blocked_transpose:
    input: MX
    groups: Groups
    slot_of: Pointer
    top_k: Int32
    rows: Int32
    width: Int32
    out_values: Pointer
    out_scales: Pointer
    padded_ends: Pointer
    panels: Int32


@struct
class cast_columns:
    input: Pointer
    batch_stride: Int64
    row_stride: Int64
    out: MX
    height: Int32
    width: Int32


@struct
class cast_rows:
    input: MX
    out: MX
    row_of: Pointer
    top_k: Int32
    width: Int32


@struct
class cast_shards:
    shards: Shards
    count: Int32
    values: Pointer
    scales: Pointer


@struct
class cast_weight:
    first: Part
    second: Part
    parts: Int32
    plain: MX
    transposed: MX
    stripes: Int32
    width: Int32


@struct
class check_offsets:
    groups: Groups
    length: Int32


@struct
class clear_tail:
    out: Pointer
    groups: Groups
    rows: Int64
    vectors: Int64


@struct
class combine:
    rows: Pointer
    row_of: Pointer
    top_k: Int32
    out: Pointer
    out_stride: Int32
    tokens: Int32
    width: Int32
    sparse: Int32
    bias: OutputBias


@struct
class dequantize:
    input: MX
    out: Pointer
    rows: Int32
    width: Int32


@struct
class destinations:
    ids: Pointer
    slots: Int32
    top_k: Int32
    experts_per_rank: Int32
    ranks: Int32
    rank_of: Pointer
    counts: Pointer
    count_stride: Int32


@struct
class fetch_rows:
    outboxes: Pointer
    ranks: Int32
    tokens: Int32
    vectors: Int32
    out: Pointer
    present: Pointer
    choices: Choices


@struct
class fetch_sums:
    outboxes: Pointer
    ranks: Int32
    capacity: Int32
    rank_of: Pointer
    tokens: Int32
    top_k: Int32
    width: Int32
    first_column: Int32
    columns: Int32
    out: Pointer
    score_grads: Pointer


@struct
class group_sum:
    rows: Pointer
    groups: Groups
    out: Pointer
    width: Int32


@struct
class grouped_gemm:
    a: TensorMap
    b: TensorMap
    outputs: Outputs
    problem: Problem


@struct
class hold:
    start: Pointer
    nanoseconds: Int64


@struct
class output_bias_grads:
    grad: MX
    bias: OutputBias
    slot_of: Pointer
    top_k: Int32
    width: Int32
    out: Pointer
    terms: Pointer
    rows: Int64


@struct
class route:
    ids: Pointer
    slots: Int32
    chunk_size: Int32
    experts: Int32
    least_id: Int32
    counts: Pointer
    ends: Pointer
    slot_of: Pointer
    row_of: Pointer
    rows: Int32


@struct
class sum_scores:
    terms: Pointer
    row_of: Pointer
    out: Pointer
    slots: Int32
    rows: Int64
    pieces: Int32


@struct
class transpose:
    input: MX
    partner: MX
    groups: Groups
    slot_of: Pointer
    top_k: Int32
    out: MX
    tokens: Pointer
    width: Int32


@struct
class write_choices:
    scores: Pointer
    ids: Pointer
    row_of: Pointer
    slots: Int32
    top_k: Int32
    experts_per_rank: Int32
    out: Pointer
    out_stride: Int64
    carrier_of: Pointer
