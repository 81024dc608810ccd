"""How a kernel spreads rows over a block's threads, registers and shared memory.

A block stays on its SM for the whole launch and is split into *teams* of whole warps. A team works on one row at a
time, and each of its threads always owns the same columns. A plan depends on the spec and the GPU, never on a call, so
a row is always summed in the same order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from engram.kernels.contracts import ConvBackwardSpec, ConvForwardSpec, GateBackwardSpec, GateForwardSpec

WARP = 32
VECTOR_BYTES = 16
FUSE_THREADS = 256
REDUCE_SLICES = 8
# A tiled convolution keeps one sum per row between its two passes, so it takes this many rows at a time.
TILED_RUN = 64

_MAX_TEAMS = 15  # a block has 16 barriers, and the first is the whole block's
_MAX_CONV_TEAMS = 6  # more would shorten the runs, and each run reads its first rows again
_MAX_STAGES = 4
_MAX_ELEMENTS = 32  # of a row, per thread
# By threads in a block, which have 128, 168 and 255 registers each. A step needs the rest, or it spills.
_MOST_HELD_REGISTERS = {512: 48, 384: 80, 256: 160}
_TILE_SHAPES = ((2, 512), (2, 256), (1, 256), (1, 128))  # vectors and threads


@dataclass(frozen=True)
class Plan:
    width: int
    lanes: int  # elements in a vector
    vectors: int  # per thread and chunk
    team_threads: int
    teams: int = 1
    stages: int = 1  # steps whose loads are in flight or in use
    weight_in_shared: bool = False
    grad_weight_in_registers: bool = False

    @property
    def threads(self) -> int:
        return self.teams * self.team_threads

    @property
    def elements(self) -> int:
        return self.vectors * self.lanes

    @property
    def chunk_width(self) -> int:
        return self.elements * self.team_threads

    @property
    def chunks(self) -> int:
        return -(-self.width // self.chunk_width)

    @property
    def tiled(self) -> bool:
        return self.chunks > 1

    @property
    def sweeps(self) -> int:
        """A row that fits is summed and written in one sweep. A tiled row is swept chunk by chunk, once for each."""
        return 2 * self.chunks if self.tiled else 1

    def value_slots(self, streams: int) -> int:
        """The gate's value lasts for all streams, so it needs fewer slots than there are stages."""
        return 1 + -(-(self.stages - 1) // streams)

    def conv_sum_slots(self, kernel_size: int) -> int:
        return TILED_RUN + 2 * kernel_size if self.tiled else 2

    def shared_bytes(self, bytes_per_column: int, sums: int, folds: bool = False) -> int:
        rows = bytes_per_column * self.chunk_width * self.teams
        fold = 4 * self.lanes * self.threads if folds and self.teams > 1 else 0
        return rows + 4 * sums * self.threads // WARP + fold + 256  # TileLang pads between buffers


def gate_forward(spec: GateForwardSpec, shared_limit: int) -> Plan:
    x, kv = spec.dtype.itemsize, spec.kv_dtype.itemsize

    def shared(plan: Plan) -> int:
        return plan.shared_bytes(plan.stages * (x + kv) + plan.value_slots(spec.hc_mult) * kv, 6 * spec.hc_mult)

    def shared_with_weight(plan: Plan) -> int:
        return shared(plan) + 4 * spec.hc_mult * plan.chunk_width

    # Two fp32 weights are more bytes than a row's activations, and overflow L1. Their product is best kept on chip.
    search = _Search(spec.hidden_size, max(x, kv), shared_with_weight, shared_limit, comfortable=shared_limit)
    plan = search.whole_rows(registers=0)
    if plan and plan.stages > 1:
        return replace(plan, weight_in_shared=True)
    search = _Search(spec.hidden_size, max(x, kv), shared, shared_limit)
    return search.whole_rows(registers=0) or search.tiles(registers=0)


def gate_backward(spec: GateBackwardSpec, shared_limit: int) -> Plan:
    x, kv = spec.dtype.itemsize, spec.kv_dtype.itemsize

    def shared(plan: Plan) -> int:
        rows = plan.stages * (2 * x + kv) + plan.value_slots(spec.hc_mult) * kv
        return plan.shared_bytes(rows, 2 * spec.hc_mult, folds=True)

    search = _Search(spec.hidden_size, max(x, kv), shared, shared_limit)
    if plan := search.whole_rows(registers=spec.hc_mult + 1):
        return replace(plan, grad_weight_in_registers=True)
    # The weight's gradient is then summed in the block's row of `partial`, which only one team can own.
    return search.whole_rows(registers=2, max_teams=1) or search.tiles(registers=2)


def conv_forward(spec: ConvForwardSpec, shared_limit: int) -> Plan:
    def shared(plan: Plan) -> int:
        rows = spec.kernel_size - 1 + plan.stages * (1 + spec.residual)
        return plan.shared_bytes(rows * spec.dtype.itemsize, plan.conv_sum_slots(spec.kernel_size))

    search = _Search(spec.hidden_size, spec.dtype.itemsize, shared, shared_limit)
    return search.whole_rows(spec.kernel_size, _MAX_CONV_TEAMS) or search.tiles(spec.kernel_size)


def conv_backward(spec: ConvBackwardSpec, shared_limit: int) -> Plan:
    def shared(plan: Plan) -> int:
        rows = (spec.kernel_size - 1 + 2 * plan.stages) * spec.dtype.itemsize + 4 * spec.kernel_size
        return plan.shared_bytes(rows, plan.conv_sum_slots(spec.kernel_size), folds=True)

    # L1 holds only one stream's taps, and a step works on all K rows at once.
    search = _Search(
        spec.hidden_size, spec.dtype.itemsize, shared, shared_limit, 195 << 10, extra_registers=6 * spec.kernel_size
    )
    return search.whole_rows(spec.kernel_size, _MAX_CONV_TEAMS) or search.tiles(spec.kernel_size)


@dataclass(frozen=True)
class _Search:
    """Below, `registers` is how many fp32 numbers a thread holds for each of its columns from step to step."""

    width: int
    itemsize: int
    shared: Callable[[Plan], int]
    shared_limit: int
    comfortable: int = 163 << 10  # shared memory beyond this comes out of the L1 cache that holds the weights
    extra_registers: int = 0

    def whole_rows(self, registers: int, max_teams: int = _MAX_TEAMS) -> Plan | None:
        """The plan with the most rows under way, then the most threads to hide latency. None if no row fits."""
        return max(
            self._whole_row_plans(registers, max_teams),
            key=lambda plan: (plan.stages > 1, plan.teams, plan.threads, -plan.vectors),
            default=None,
        )

    def tiles(self, registers: int) -> Plan:
        """The widest chunk that can be double-buffered."""
        lanes = VECTOR_BYTES // self.itemsize
        plans = (Plan(self.width, lanes, vectors, threads, stages=2) for vectors, threads in _TILE_SHAPES)
        fitting = (plan for plan in plans if plan.threads <= self._max_threads(registers * plan.elements))
        return self._deepen(next(plan for plan in fitting if self.shared(plan) <= self.shared_limit))

    def _whole_row_plans(self, registers: int, max_teams: int) -> Iterator[Plan]:
        lanes = VECTOR_BYTES // self.itemsize
        for vectors in range(1, _MAX_ELEMENTS // lanes + 1):
            team_threads = WARP * -(-self.width // (WARP * vectors * lanes))
            most_teams = min(max_teams, self._max_threads(registers * vectors * lanes) // team_threads)
            for teams in range(1, most_teams + 1):
                plan = self._deepen(Plan(self.width, lanes, vectors, team_threads, teams))
                if self.shared(plan) <= (self.shared_limit if teams == 1 else self._comfortable):
                    yield plan

    def _deepen(self, plan: Plan) -> Plan:
        for stages in range(plan.stages + 1, _MAX_STAGES + 1):
            deeper = replace(plan, stages=stages)
            if self.shared(deeper) <= (self.shared_limit if stages == 2 and plan.teams == 1 else self._comfortable):
                plan = deeper
        return plan

    def _max_threads(self, registers: int) -> int:
        held = registers + self.extra_registers
        return next((threads for threads, most in _MOST_HELD_REGISTERS.items() if held <= most), 0)

    @property
    def _comfortable(self) -> int:
        return min(self.shared_limit, self.comfortable)
